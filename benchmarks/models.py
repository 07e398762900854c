"""The models that are measured. `load("bert")` gives `(model, args, kwargs)`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from benchmarks.inputs import Batch, Inputs, Noise, Photographs, Prose, as_arguments
from benchmarks.unet import UNet
from benchmarks.weights import randomize

CALIBRATION_BATCHES = 64


@dataclass(frozen=True)
class Entry:
    build: Callable[[], nn.Module]
    inputs: Inputs
    # The peers' quantizers have settings of their own for transformers.
    is_transformer: bool = False


def _classifier(name: str, inputs: Photographs, is_transformer: bool = False) -> Entry:
    return Entry(lambda: _pretrained("AutoModelForImageClassification", name), inputs, is_transformer)


def _text_encoder(name: str, length: int, architecture: str = "AutoModel") -> Entry:
    return Entry(lambda: _pretrained(architecture, name), Prose(name, length), is_transformer=True)


def _pretrained(architecture: str, name: str) -> nn.Module:
    return getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)


def _untrained(build: Callable[[], nn.Module], inputs: Inputs) -> Entry:
    return Entry(lambda: randomize(build(), inputs.batches("calibration", 1)[0]), inputs)


MODELS = {
    "resnet50": _classifier("microsoft/resnet-50", Photographs(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))),
    "vit": _classifier("google/vit-base-patch16-224", Photographs(), is_transformer=True),
    "bert": _text_encoder("google-bert/bert-base-uncased", 128),
    "minilm": _text_encoder("sentence-transformers/all-MiniLM-L6-v2", 32),
    "mobilenetv2": _untrained(
        lambda: transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000)),
        Photographs(),
    ),
    "hifigan": _untrained(
        lambda: transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig()), Noise((1, 32, 80))
    ),
    "distilbert": _text_encoder("distilbert/distilbert-base-uncased", 128),
    "roberta": _text_encoder("FacebookAI/roberta-base", 128),
    "t5-encoder": _text_encoder("google-t5/t5-small", 128, "T5EncoderModel"),
    "unet": _untrained(UNet, Photographs(size=128)),
}

SETS = {
    "default": ["resnet50", "vit", "bert", "minilm", "mobilenetv2", "hifigan"],
    "general": ["distilbert", "roberta", "t5-encoder", "unet"],
    "all": list(MODELS),
}


def load(name: str) -> tuple[nn.Module, tuple, dict]:
    """The model in eval mode, with the arguments that it is timed on. Every call gives the same values."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    entry = MODELS[name]
    # Pretrained models need the seed too: RoBERTa's checkpoint has no pooler.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = entry.build().eval()
    return model, *as_arguments(entry.inputs.example())


def calibration(name: str) -> list[Batch]:
    """The batches on which every int8 contestant is calibrated."""
    return MODELS[name].inputs.batches("calibration", CALIBRATION_BATCHES)
