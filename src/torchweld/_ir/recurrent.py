"""The loop of a recurrent layer. What its inputs add to the gates comes from an ordinary linear layer."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def _step(kind: str, given: Tensor, own: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    if kind == "lstm":
        entry, forget, candidate, exit = (given + own).chunk(4, 1)
        cell = forget.sigmoid() * cell + entry.sigmoid() * candidate.tanh()
        return exit.sigmoid() * cell.tanh(), cell
    if kind == "gru":
        (reset, update, new), (own_reset, own_update, own_new) = given.chunk(3, 1), own.chunk(3, 1)
        new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
        return (hidden - new) * (update + own_update).sigmoid() + new, cell
    return getattr(given + own, kind)(), cell


def recur(
    gates: Tensor,
    batch_sizes: Tensor | None,
    hidden: Tensor,
    cell: Tensor | None,
    weights: Tensor,
    biases: Tensor,
    projections: Tensor | None,
    kind: str,
) -> Tensor:
    """`gates` has a row for each sequence at each step, as a packed sequence has. The others start with the direction.

    The result is (row, direction, unit): the outputs, then the last hidden states, then the last cells. A projection
    fills only the first units.
    """
    (directions, batch, width), units = hidden.shape, weights.shape[1] // GATES[kind]
    sizes = [batch] * (len(gates) // max(batch, 1) or 1) if batch_sizes is None else batch_sizes.tolist()
    if sizes[0] != batch:
        raise RuntimeError(f"the hidden state is for {batch} sequences, and the input has {sizes[0]}")
    result = gates.new_zeros(len(gates) + 2 * batch, directions, units)
    for direction, given in enumerate(gates.chunk(directions, 1)):
        outputs, states, cells = result[:, direction].split([len(gates), batch, batch])
        states[:, :width], cells[:] = hidden[direction], 0 if cell is None else cell[direction]
        steps = list(zip(given.split(sizes), outputs.split(sizes)))
        for step, output in reversed(steps) if direction else steps:
            state = states[: len(step), :width]
            own = F.linear(state, weights[direction], biases[direction])
            new, cells[: len(step)] = _step(kind, step, own, state, cells[: len(step)])
            output[:, :width] = state[:] = new if projections is None else F.linear(new, projections[direction])
    return result
