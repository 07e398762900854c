"""torch's recurrent layers as a linear layer and one operator for the loop, which a trace would otherwise unroll."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ir import recurrent
from .._torch import OpOverload
from .errors import NeedsPython, TraceFailed

_SCHEMA = """(Tensor gates, Tensor? batch_sizes, Tensor hidden, Tensor? cell, Tensor weights, Tensor biases,
    Tensor? projections, str kind) -> (Tensor, Tensor, Tensor)"""
_TRAINS = "a recurrent layer trains in ATen"


def _parts(gates: Tensor, batch_sizes: Tensor | None, hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _, batch, width = hidden.shape
    outputs, states, cells = recurrent.recur(gates, batch_sizes, hidden, *rest).split([len(gates), batch, batch])
    parts = outputs[..., :width].flatten(1), states[..., :width].transpose(0, 1), cells.transpose(0, 1)
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in parts)


def _fake_parts(
    gates: Tensor, _: object, hidden: Tensor, __: object, weights: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    (directions, batch, width), units = hidden.shape, weights.shape[1] // recurrent.GATES[rest[-1]]
    shapes = (gates.shape[0], directions * width), hidden.shape, (directions, batch, units)
    return tuple(map(gates.new_empty, shapes))


def _no_backward(*_: object) -> None:
    raise NeedsPython(_TRAINS)


@functools.cache
def operator() -> OpOverload:
    """Registered at its first use, since importing torchweld changes nothing in torch."""
    made = torch.library.custom_op("torchweld::recur", _parts, mutates_args=(), schema=_SCHEMA)
    made.register_fake(_fake_parts)
    made.register_autograd(_no_backward)
    return torch.ops.torchweld.recur.default


def _layer(
    kind: str, x: Tensor, batch_sizes: Tensor | None, states: Sequence[Tensor], weights: Sequence[Sequence[Tensor]]
) -> Sequence[Tensor]:
    """`weights` has each direction's: for the input and the state, then their biases, and then the projection."""
    of_input, of_state, *rest = map(torch.stack, zip(*weights))
    has_biases, has_projection = len(rest) > 1, len(rest) % 2 == 1
    biases = rest[:2] if has_biases else [of_state.new_zeros(of_state.shape[:2])] * 2
    gates = F.linear(x, of_input.flatten(0, 1), biases[0].flatten())
    widths = of_state.shape[2], of_state.shape[1] // recurrent.GATES[kind]
    if any(each.shape != (*states[0].shape[:2], width) for each, width in zip(states, widths)):
        raise TraceFailed("the states do not fit the layer")
    cell, projection = states[1] if kind == "lstm" else None, rest[-1] if has_projection else None
    return operator()(gates, batch_sizes, states[0], cell, of_state, biases[1], projection, kind)


def _traced(kind: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    is_packed = len(args) == 9 and not isinstance(args[3], bool)
    if kwargs or len(args) != 9:
        raise NeedsPython("a recurrent function is called with keywords")
    x, batch_sizes, rest = args[0], args[1] if is_packed else None, args[1 + is_packed :]
    given, flat, _, layers, dropout, trains, is_bidirectional, *is_batch_first = rest
    states, directions = list(given) if kind == "lstm" else [given], 1 + is_bidirectional
    if trains and (dropout or torch.is_grad_enabled()):
        raise NeedsPython(_TRAINS)
    if torch.is_autocast_enabled("cpu") or any(each.dtype != torch.float32 for each in (x, *states, *flat)):
        raise NeedsPython("a recurrent layer has kernels only in float32")
    x = x.transpose(0, 1) if any(is_batch_first) else x
    leading, count = x.shape[:-1], len(flat) // (layers * directions)
    if states[0].shape[0] != layers * directions or (not is_packed and states[0].shape[1] != leading[1]):
        raise TraceFailed("the states do not fit the input")
    x, lasts = x.flatten(0, -2), []
    for first in range(0, layers * directions, directions):
        weights = [flat[at * count : (at + 1) * count] for at in range(first, first + directions)]
        x, *last = _layer(kind, x, batch_sizes, [each[first : first + directions] for each in states], weights)
        lasts.append(last[: len(states)])
    x = x.view(*leading, x.shape[-1])
    return x.transpose(0, 1) if any(is_batch_first) else x, *map(torch.cat, zip(*lasts))


_FUNCTIONS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
RECURRENT: dict[object, Callable[..., Any]] = {
    function: functools.partial(_traced, kind) for function, kind in _FUNCTIONS.items()
}
