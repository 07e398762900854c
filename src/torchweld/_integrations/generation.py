"""How a transformers model is called in the steps of `generate`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

_NOT_OPTIONS = ("transformers_version", "_from_model_config", "_commit_hash", "_original_object_hash")


def generates(model: nn.Module) -> bool:
    """Whether it has transformers' `generate`, or a wrapper around that."""
    library = sys.modules.get("transformers.generation.utils")
    has_it = library is not None and any(isinstance(each, library.GenerationMixin) for each in model.modules())
    return has_it and hasattr(type(model), "generate")


def why_own_loop(model: Any) -> str:
    """Why the usual loop over tokens would not do what the model's `generate` does."""
    mixin = sys.modules["transformers.generation.utils"].GenerationMixin
    if not isinstance(model, mixin):
        return "it wraps the model that generates: optimize that one, or for PEFT the result of merge_and_unload()"
    if type(model).generate is not mixin.generate:
        return "its class has a generate of its own, which is Python"
    if model.main_input_name != "input_ids":
        return f"it generates from {model.main_input_name}, and not from tokens"
    return "" if Generator(model).cache_name else "it has no key-value cache"


class Generator:
    def __init__(self, model: Any) -> None:
        self.model, self.has_encoder = model, bool(model.config.is_encoder_decoder)
        taken = inspect.signature(model.forward).parameters
        self.cache_name = next((name for name in ("cache", "past_key_values") if name in taken), "")
        self.most_positions: int | None = getattr(model.config, "max_position_embeddings", None)
        self._plain: dict[str, object] = {"use_cache": True, "return_dict": True}
        self._plain |= {"logits_to_keep": 1} if "logits_to_keep" in taken else {}
        names = {"tokens": "input_ids", "mask": "attention_mask", "positions": "position_ids"}
        if self.has_encoder:
            names = {"tokens": "decoder_input_ids", "source": "input_ids", "source_mask": "attention_mask"}
        self._names = {ours: theirs for ours, theirs in names.items() if theirs in taken}

    def options(self) -> dict[str, Any]:
        """Those of its generation config that differ from transformers' defaults."""
        given = self.model.generation_config.to_diff_dict()
        return {name: value for name, value in given.items() if name not in _NOT_OPTIONS and value is not None}

    def keywords(self, given: Mapping[str, Tensor], cache: object, encoded: Tensor | None) -> dict[str, Any]:
        """For `forward`. The first step has no cache yet, and runs the encoder."""
        kwargs: dict[str, Any] = {theirs: given[ours] for ours, theirs in self._names.items()}
        if encoded is not None:
            kwargs["encoder_outputs"] = (encoded,)
            del kwargs["input_ids"]
        return kwargs | ({} if cache is None else {self.cache_name: cache}) | self._plain

    def parts_of(self, kwargs: Mapping[str, Any]) -> tuple[dict[str, Tensor], object, Tensor | None]:
        """What `keywords` made these from."""
        given = {ours: kwargs[theirs] for ours, theirs in self._names.items() if theirs in kwargs}
        return given, kwargs.get(self.cache_name), kwargs.get("encoder_outputs", [None])[0]

    def cache_of(self, result: Any) -> Any:
        return result.get(self.cache_name)

    def encoded_of(self, result: Any) -> Any:
        return result.encoder_last_hidden_state if self.has_encoder else None

    def windows_of(self, cache: Any) -> list[int]:
        """The lengths of the sliding windows that a text can fill."""
        found = {getattr(layer, "sliding_window", None) for layer in _own(cache).layers}
        return sorted(each for each in found if each and each + 6 < (self.most_positions or sys.maxsize))

    @staticmethod
    def lengthen(cache: Any, count: int) -> None:
        for index, layer in enumerate(_own(cache).layers):
            more = (each.new_zeros(*each.shape[:2], count, each.shape[3]) for each in (layer.keys, layer.values))
            _own(cache).update(*more, index)

    def greedy(self, tokens: Tensor, mask: Tensor, count: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The sequences and each step's logits, from the model's own `generate`."""
        plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
        lengths = {"max_new_tokens": count, "min_new_tokens": count, "max_length": None, "min_length": None}
        with torch.random.fork_rng([]):
            result = self.model.generate(
                tokens, attention_mask=mask, **plain, **lengths, return_dict_in_generate=True, output_logits=True
            )
        return result.sequences, result.logits


def _own(cache: Any) -> Any:
    """Without what an encoder put there."""
    return getattr(cache, "self_attention_cache", cache)
