"""`save`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._frontend import backend
from .._frontend.figures import figure_of
from .._frontend.forward import Forward, forwards_of
from .._quant.recipe import rows_of
from .captures import Capture, captures_of
from .format import container
from .format.calls import Signature
from .format.decoding import decode_trace, written_weights
from .format.document import decode_document, encode_document, name_of_rows
from .format.encoding import encode_capture
from .format.errors import ModelFileError, require
from .loading import LoadedForward
from .widening import widened


def save(fast: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes an optimized model to one file, which `load` opens without the model's source.

    The file takes the kinds of call that the model has had, at any size that its code treats alike. An older file at
    the path stays whole until the new one is. Raises `ModelFileError` if the model cannot be saved.
    """
    forward = forwards_of(fast).get("") if isinstance(fast, nn.Module) else None
    if forward is None and isinstance(fast, nn.Module) and backend.is_compiled(fast):
        raise ModelFileError("cannot save the graphs of torch.compile: save torchweld.optimize(model) instead")
    if forward is None:
        raise TypeError(f"save takes a model from torchweld.optimize(model), not this {type(fast).__name__}")
    path = os.fspath(path)
    if isinstance(forward, LoadedForward):
        container.write(path, *forward.contents())
        return
    try:
        container.write(path, *_contents(fast, forward))
    except ModelFileError as error:
        raise ModelFileError(f"cannot save {type(fast).__name__}: {error}") from None


def _contents(fast: nn.Module, forward: Forward) -> tuple[bytes, dict[str, torch.Tensor]]:
    captures, names = captures_of(fast, forward), _Names(fast)
    traces = _encoded(captures, names) + _optional(widened(captures)[len(captures) :], names)
    _check_writes([key for each in traces for key in written_weights(each)], names.tensors)
    rounded = rows_of(forward.settings.recipe) if forward.settings.recipe else {}
    names.tensors |= {name_of_rows(path): rows for path, rows in rounded.items()}
    signature = Signature.of(forward.__wrapped__)
    text = encode_document(type(fast).__name__, forward.settings, figure_of(fast), signature, traces)
    # What would not load is refused now, while the model is still at hand.
    document = decode_document(text, lambda key, _: names.tensors[key])
    return text, {key: names.tensors[key] for key in document.tensors}


def _encoded(captures: Sequence[Capture], names: _Names) -> list[dict[str, Any]]:
    """Traces with gradients and without are mostly the same."""
    traces: list[dict[str, Any]] = []
    for capture in captures:
        encoded = encode_capture(capture, names.add)
        if not any(encoded | {"example": earlier["example"]} == earlier for earlier in traces):
            traces.append(encoded)
    return traces


def _optional(captures: Sequence[Capture], names: _Names) -> list[dict[str, Any]]:
    """A trace that the user did not ask for must not stop the save."""
    traces = []
    for capture in captures:
        try:
            encoded = encode_capture(capture, names.add)
            decode_trace(encoded, (), lambda key, _: names.tensors[key])
        except ModelFileError:
            continue
        traces.append(encoded)
    return traces


def _check_writes(written: Sequence[str], tensors: dict[str, torch.Tensor]) -> None:
    sharers = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    for key in written:
        alone = sharers[tensors[key].untyped_storage().data_ptr()] == 1 or not tensors[key].numel()
        require(alone, f"forward changes {key}, which shares its memory with another tensor: clone it")


class _Names:
    """Parameters and buffers keep their names. Other tensors, such as those that the code spells out, get a number."""

    def __init__(self, fast: nn.Module) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._known = {id(tensor): key for key, tensor in (*fast.named_buffers(), *fast.named_parameters())}

    def add(self, tensor: torch.Tensor) -> str:
        key = self._known.setdefault(id(tensor), f"__tensor_{len(self.tensors)}__")
        self.tensors[key] = tensor
        return key
