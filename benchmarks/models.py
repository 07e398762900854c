"""The models that are measured. `load("bert")` gives `(model, args, kwargs)`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from benchmarks.inputs import WORDS, Batch, Clicks, Inputs, Noise, Photographs, Prose, Words, as_arguments, joined
from benchmarks.sparse import Recommender, Tagger
from benchmarks.unet import UNet
from benchmarks.weights import randomize

CALIBRATION_BATCHES = 64  # of one sample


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


def _untrained(build: Callable[[], nn.Module], inputs: Inputs, is_transformer: bool = False) -> Entry:
    return Entry(lambda: randomize(build(), inputs.batches("calibration", 1)[0]), inputs, is_transformer)


def _untrained_classifier(family: str, size: int = 224, is_transformer: bool = False, **settings: object) -> Entry:
    def build() -> nn.Module:
        config = transformers.AutoConfig.for_model(family, num_labels=1000, **settings)
        return transformers.AutoModelForImageClassification.from_config(config)

    return _untrained(build, Photographs(size), is_transformer)


def _efficientnet_b2() -> nn.Module:
    """Its feature maps have odd sizes."""
    scale = {"width_coefficient": 1.1, "depth_coefficient": 1.2, "hidden_dim": 1408, "depthwise_padding": [5, 8, 16]}
    model = transformers.EfficientNetForImageClassification(transformers.EfficientNetConfig(num_labels=1000, **scale))
    # The same mean. OpenVINO refuses the original, whose window is larger than the image.
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return model


def _deberta() -> nn.Module:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 12, "num_attention_heads": 6}
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
    relative |= {"norm_rel_ebd": "layer_norm", "share_att_key": True, "position_biased_input": False}
    return transformers.DebertaV2Model(transformers.DebertaV2Config(vocab_size=WORDS, **sizes, **relative))


def _yolos() -> nn.Module:
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3, "image_size": [800, 1333]}
    config = transformers.YolosConfig(num_labels=91, use_mid_position_embeddings=False, **sizes)
    model = transformers.YolosForObjectDetection(config)
    for parameter in model.vit.embeddings.parameters(recurse=False):
        nn.init.normal_(parameter, std=0.2)  # zeros would make all detection tokens alike
    return model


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
    "minilm-128": _text_encoder("sentence-transformers/all-MiniLM-L6-v2", 128),
    # ConvNeXt-tiny. Its default layer scale of 1e-6 would hide a wrong block.
    "convnext": _untrained_classifier("convnext", layer_scale_init_value=0.5),
    # RegNetY-1.6GF.
    "regnet": _untrained_classifier("regnet", depths=[2, 6, 17, 2], hidden_sizes=[48, 120, 336, 888], groups_width=24),
    "efficientnet": _untrained(_efficientnet_b2, Photographs(size=260)),
    "swin": _untrained_classifier("swin", is_transformer=True),
    # Three seconds of sound.
    "wav2vec2": Entry(
        lambda: _pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"), Noise((1, 48000)), is_transformer=True
    ),
    "whisper-encoder": Entry(
        lambda: _pretrained("AutoModel", "openai/whisper-base").encoder, Noise((1, 80, 3000)), is_transformer=True
    ),
    "tagger": Entry(Tagger, Words(64)),
    "recommender": Entry(Recommender, Clicks()),
    # SegFormer-B0, DeBERTa-v3-xsmall, MobileViT-S and YOLOS-tiny.
    "segformer": _untrained(
        lambda: transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150)),
        Photographs(size=512),
        is_transformer=True,
    ),
    "deberta": _untrained(_deberta, Words(128), is_transformer=True),
    "mobilevit": _untrained_classifier("mobilevit", size=256),
    "yolos": _untrained(_yolos, Photographs(size=416), is_transformer=True),
}

SETS = {
    "default": ["resnet50", "vit", "bert", "minilm", "mobilenetv2", "hifigan"],
    "general": ["distilbert", "roberta", "t5-encoder", "unet"],
    "unseen": ["convnext", "regnet", "efficientnet", "swin", "wav2vec2", "whisper-encoder"],
    "sparse": ["tagger", "recommender"],
    "varied": ["segformer", "deberta", "mobilevit", "yolos"],
    "all": list(MODELS),
}


def load(name: str, batch: int = 1) -> tuple[nn.Module, tuple, dict]:
    """The model in eval mode, with the arguments that it is timed on. Every call gives the same values."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    entry = MODELS[name]
    # Pretrained models need the seed too: RoBERTa's checkpoint has no pooler.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = entry.build().eval()
    return model, *as_arguments(entry.inputs.example(batch))


def calibration(name: str, batch: int = 1) -> list[Batch]:
    """The batches on which every int8 contestant is calibrated."""
    samples = MODELS[name].inputs.batches("calibration", math.ceil(CALIBRATION_BATCHES / batch) * batch)
    return [joined(samples[start : start + batch]) for start in range(0, len(samples), batch)]
