"""The batches that users give for calibration and for warming up."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .._frontend.forward import forwards_of
from .._frontend.io.caches import is_cache
from .._frontend.jobs import compiled_job
from .._integrations import sentences
from .._progress import counting
from .._torch import pytree

_MOST_RUNS = 8


class Sample(NamedTuple):
    """One batch, with the model's fp32 answer."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    reference: Any = None

    def run(self, model: nn.Module, method: Callable[..., Any] | None = None) -> Any:
        """Runs again after a call that had to stay in eager, so that all that can be compiled is."""
        for _ in range(_MOST_RUNS):
            before = _calls_put_off(model)
            output = self._run_once(model, method or model)
            if _calls_put_off(model) == before:
                break
        return output

    def _run_once(self, model: nn.Module, call: Callable[..., Any]) -> Any:
        # On copies, since the model may write to its arguments and a loader may reuse its memory.
        args, kwargs = copied((self.args, self.kwargs))
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        with torch.no_grad():
            output = call(*args, **kwargs)
            # The original shares these, and every trial must start from the same values.
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.copy_(before)
        return output


def _calls_put_off(model: nn.Module) -> int:
    return sum(forward.strict_mode.put_off for forward in forwards_of(model).values())


def copied(tree: object) -> Any:
    """A tensor that occurs twice still does, since a capture depends on that."""
    copies: dict[int, object] = {}

    def copy_of(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return copies.setdefault(id(leaf), leaf.detach().clone())
        return copies.setdefault(id(leaf), copy.deepcopy(leaf)) if is_cache(type(leaf)) else leaf  # type: ignore[arg-type]

    return pytree.tree_map(copy_of, tree)


def samples_of(fast: nn.Module, batches: Iterable[object], purpose: str, description: str) -> Iterator[Sample]:
    if isinstance(batches, (torch.Tensor, Mapping, str)) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(f"{purpose} takes an iterable of batches, not one {type(batches).__name__}: try [batch]")
    if job := compiled_job(fast):
        batches = list(batches)  # type: ignore[arg-type]
        if all(map(sentences.is_text, batches)):
            features = counting(list(sentences.features_of(fast, batches)), description)
            yield from (Sample((each,), {sentences.ONLY: job.result}) for each in features)
            return
    for index, batch in enumerate(counting(batches, description)):
        if isinstance(batch, Mapping):
            yield Sample((), dict(batch))
        elif isinstance(batch, (torch.Tensor, tuple, list)):
            yield Sample((batch,) if isinstance(batch, torch.Tensor) else tuple(batch), {})
        else:
            raise TypeError(
                f"{purpose} batch {index} is a {type(batch).__name__}, "
                "not a tensor, a tuple of arguments or a dict of keywords"
            )
