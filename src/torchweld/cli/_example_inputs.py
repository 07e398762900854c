"""Makes seeded random inputs for a Hugging Face model from its config."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers

from torchweld.cli._errors import InputError

_TOKENS = 128
_DECODER_TOKENS = 32
_IMAGE_SIZE = 224
_AUDIO_SAMPLES = 16_000
_AUDIO_FRAMES = 100

Inputs = dict[str, Any]


def example_inputs(model: transformers.PreTrainedModel, batch: int, length: int | None) -> Inputs:
    config = model.config
    if model.main_input_name not in _MAKERS:
        raise InputError(
            f"cannot make a {model.main_input_name!r} input for {type(model).__name__}: use a file.py:function"
        )
    parameters = inspect.signature(model.forward).parameters
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if hasattr(config, "text_config") and hasattr(config, "vision_config") and "return_loss" in parameters:
            # A pair of towers, as in CLIP, needs both inputs.
            inputs = _text(config.text_config, batch, length) | _image(config.vision_config, batch, None)
        else:
            inputs = _MAKERS[model.main_input_name](getattr(config, "encoder", config), batch, length)
        if config.is_encoder_decoder and "decoder_input_ids" in parameters:
            vocabulary = getattr(config, "decoder", config).vocab_size
            # BART's classifiers need as many tokens on both sides.
            shape = inputs["input_ids"].shape if "input_ids" in inputs else (batch, _DECODER_TOKENS)
            inputs["decoder_input_ids"] = torch.randint(vocabulary, shape)
    if "attention_mask" not in parameters:
        inputs.pop("attention_mask", None)
    # One forward pass has no use for a cache of keys and values.
    if "use_cache" in parameters:
        inputs["use_cache"] = False
    return inputs


def tokenizer_calls(model: Any, inputs: Inputs) -> tuple[Inputs, ...]:
    """The inputs with the keywords that a tokenizer or a processor gives."""
    plain = {name: value for name, value in inputs.items() if name != "use_cache"}
    has_types = getattr(model.config, "type_vocab_size", 0) > 1 and "input_ids" in inputs
    if has_types and "token_type_ids" in inspect.signature(model.forward).parameters:
        return plain, plain | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}
    return (plain,)


def _text(config: transformers.PreTrainedConfig, batch: int, length: int | None) -> Inputs:
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or 0
    if length and 0 < limit < length:
        raise InputError(f"--length {length} is more than the model's {limit} positions")
    length = length or (min(_TOKENS, limit) if limit > 0 else _TOKENS)
    tokens = torch.randint(config.vocab_size, (batch, length))
    # BART's classifiers and CLIP read their answer at the end-of-sequence token, and need exactly one.
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and 0 <= end < config.vocab_size:
        tokens[tokens == end] = (end + 1) % config.vocab_size
        tokens[:, -1] = end
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _image(config: object, batch: int, length: int | None) -> Inputs:
    size = length or getattr(config, "image_size", None) or _IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.randn(batch, getattr(config, "num_channels", 3), height, width)}


def _waveform(config: object, batch: int, length: int | None) -> Inputs:
    return {"input_values": torch.randn(batch, length or _AUDIO_SAMPLES)}


def _audio_features(config: transformers.PreTrainedConfig, batch: int, length: int | None) -> Inputs:
    if not (hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")):
        raise InputError(f"cannot tell the shape of {config.model_type}'s input_features: use a file.py:function")
    # Whisper's encoder halves the frames, and takes only its full window.
    return {"input_features": torch.randn(batch, config.num_mel_bins, length or 2 * config.max_source_positions)}


def _spectrogram(config: transformers.PreTrainedConfig, batch: int, length: int | None) -> Inputs:
    return {"spectrogram": torch.randn(batch, length or _AUDIO_FRAMES, config.model_in_dim)}


_MAKERS: dict[str, Callable[[Any, int, int | None], Inputs]] = {
    "input_ids": _text,
    "pixel_values": _image,
    "input_values": _waveform,
    "input_features": _audio_features,
    "spectrogram": _spectrogram,
}
