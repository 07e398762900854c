"""Opens a saved model, and makes inputs like those that it was saved with."""

from pathlib import Path
from typing import Any

import torch

import torchweld
from torchweld._serialize.format.calls import with_slots
from torchweld._serialize.format.decoding import SavedTrace
from torchweld.cli._errors import InputError
from torchweld.cli._workload import Workload


def open_saved(path: Path, batch: int | None, length: int | None) -> Workload:
    model: Any = torchweld.load(path)
    traces = [saved for saved in model.forward.document.traces if saved.autocast is None]
    for saved in traces:
        shapes = _shapes(saved, batch, length)
        if shapes is not None and saved.sizes_for(shapes):
            return Workload(model, *_arguments(saved, shapes))
    sizes = "these sizes" if batch or length else "which an example is known"
    raise InputError(f"{path} holds no call for {sizes}: {'; '.join(model.forward.summary().splitlines()[1:])}")


def _shapes(saved: SavedTrace, batch: int | None, length: int | None) -> list[list[int]] | None:
    """`length` sets each size but the first that may vary. None if a size that was asked for is fixed."""
    if saved.example is None:
        return None
    shapes, unused = [list(shape) for shape in saved.example], {"batch": batch, "length": length}
    for shape, spec in zip(shapes, saved.inputs):
        for axis, size in enumerate(spec.shape):
            option, wanted = ("length", length) if axis else ("batch", batch)
            if wanted and (type(size) is not int or size == wanted):
                shape[axis], unused[option] = wanted, None
    return None if any(unused.values()) else shapes


def _arguments(saved: SavedTrace, shapes: list[list[int]]) -> tuple[tuple[object, ...], dict[str, object]]:
    """Whole numbers are ones, which nearly every table has a row for, and which a mask lets through."""
    generator, sizes, tensors = torch.Generator().manual_seed(0), saved.sizes_for(shapes), []
    assert sizes
    for spec, shape in zip(saved.inputs, shapes):
        tensor = torch.empty_strided(shape, sizes.shape(spec.strides or ()), dtype=spec.dtype)
        tensors.append(tensor.normal_(generator=generator) if spec.dtype.is_floating_point else tensor.fill_(1))
    return with_slots((tuple(saved.args), saved.kwargs), lambda slot: tensors[slot.position])
