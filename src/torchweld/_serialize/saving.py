"""`save`."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from .._frontend import backend
from .._frontend.figures import figure_of
from .._frontend.forward import Forward, forwards_of
from .._frontend.jobs import compiled_job
from .._integrations.generation import Generator, generates, why_own_loop
from .._progress import working
from .._quant.recipe import loadings_of, rows_of
from .._settings import Settings
from .captures import Capture, captures_of, check_savable
from .format import container, values
from .format.calls import Signature
from .format.decoding import decode_trace, written_weights
from .format.document import as_json, decode_document, encode_document, name_of_rows
from .format.encoding import encode_capture
from .format.errors import ModelFileError, require
from .format.texts import Texts
from .generation.options import Options
from .generation.recording import Recording, record
from .loading import LoadedForward
from .rounding import Distinct, with_rounded_weights
from .sentences.recording import record_texts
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
        with working(f"Saving {path}"):
            container.write(path, *_contents(fast, forward))
    except ModelFileError as error:
        raise ModelFileError(f"cannot save {type(fast).__name__}: {error}") from None


def _contents(fast: nn.Module, forward: Forward) -> tuple[bytes, dict[str, torch.Tensor]]:
    check_savable(fast, forward)
    settings, names, distinct = forward.settings, _Names(fast), Distinct()
    recording, why_not = _recording_of(fast, settings)
    texts = _texts_of(fast)
    own = captures_of(fast, forward, recording is not None, why_not)
    for path, rows in (rows_of(settings.recipe) | loadings_of(settings.recipe) if settings.recipe else {}).items():
        names.add_as(name_of_rows(path), distinct(rows))
    steps = recording.first + recording.later if recording else []
    captures = with_rounded_weights([*steps, *widened(own)], settings, distinct)
    steps, captures = captures[: len(steps)], captures[len(steps) :]
    traces = _encoded(captures[: len(own)], names) + _optional(captures[len(own) :], names)
    _check_writes([key for each in traces for key in written_weights(each)], names.tensors)
    generation = recording and _encoded_generation(fast, recording, steps, names)
    signature, title = Signature.of(forward.__wrapped__), type(fast).__name__
    text = encode_document(title, settings, figure_of(fast), signature, traces, generation, texts, names.add_part)
    # What would not load is refused now, while the model is still at hand.
    document = decode_document(text, lambda key, _: names.tensors[key], lambda *_: None, title)
    for step in (*document.generation.first, *document.generation.later) if document.generation else ():
        step.read()
    require(document.recipe == settings.recipe, "its recipe would not load")
    return text, {key: names.tensors[key] for key in document.tensors}


def _recording_of(fast: nn.Module, settings: Settings) -> tuple[Recording | None, str]:
    """Or else why there is none, if the model generates."""
    if not generates(fast):
        return None, ""
    try:
        require(not (reason := why_own_loop(fast)), reason)
        recording = record(fast, settings)
        names = _Names(fast)
        for capture in (*recording.first, *recording.later):
            decode_trace(encode_capture(capture, names.add), (), lambda key, _: names.tensors[key])
    except ModelFileError as error:
        return None, str(error)
    except Exception as error:  # the model need not take the calls that are tried, and its other calls can be saved
        return None, f"a step raised {type(error).__name__}: {error}"
    return recording, ""


def _texts_of(fast: nn.Module) -> Texts | None:
    job = compiled_job(fast)
    try:
        return job and record_texts(fast, job)
    except ModelFileError as error:
        warnings.warn(f"the loaded model will take tokens and not texts, since {error}", stacklevel=4)
        return None


def _encoded_generation(
    fast: nn.Module, recording: Recording, steps: Sequence[Capture], names: _Names
) -> dict[str, object]:
    parts = [names.add_part(f"step_{number}", encode_capture(each, names.add)) for number, each in enumerate(steps)]
    generator = Generator(fast)
    try:
        Options.of(generator.options())
    except ValueError as error:
        warnings.warn(f"each call must override the model's generation config, since {error}", stacklevel=4)
    return {
        "options": values.encode(generator.options()),
        "has_encoder": generator.has_encoder,
        "most_positions": generator.most_positions,
        "chunk": recording.chunk,
        "first": parts[: len(recording.first)],
        "later": parts[len(recording.first) :],
    }


def _encoded(captures: Sequence[Capture], names: _Names) -> list[dict[str, object]]:
    """Traces with gradients and without are mostly the same."""
    traces: list[dict[str, object]] = []
    for capture in captures:
        encoded = encode_capture(capture, names.add)
        if not any(encoded | {"example": earlier["example"]} == earlier for earlier in traces):
            traces.append(encoded)
    return traces


def _optional(captures: Sequence[Capture], names: _Names) -> list[dict[str, object]]:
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

    def add_as(self, key: str, tensor: torch.Tensor) -> None:
        self.tensors[key], self._known[id(tensor)] = tensor, key

    def add_part(self, title: str, value: object) -> dict[str, object]:
        """JSON that is read only on demand."""
        self.add_as(key := f"__{title}__", torch.frombuffer(bytearray(as_json(value)), dtype=torch.uint8))
        return {"part": [key, len(self.tensors[key])]}
