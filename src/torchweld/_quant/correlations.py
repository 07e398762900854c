"""How a layer's input channels vary together, and int8 weights whose rounding errors cancel on such inputs.

The rounding is GPTQ's (Frantar and others, 2022). But the covariance is kept as a diagonal and a few directions. That
fits in a recipe, and lets any weights be rounded for any CPU when they are packed.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._codegen.isa import Isa
from .._kernels.feedback import ROWS, launch_feedback
from .._runtime.program import Program
from .._runtime.views import View
from .._system import thread_count
from . import scales

MOST_DIRECTIONS = 128
_MOST_ROWS, _MOST_VALUES = 4096, 8 << 20  # in a sample
_SPARE = 8  # directions that the search follows beyond those it keeps
_DAMPING = 0.1  # of the mean variance, since other inputs will differ from the sample
_BLOCK = 128


class RowSample:
    """An even sample of all rows so far."""

    def __init__(self, channels: int) -> None:
        most = min(_MOST_ROWS, max(_MOST_VALUES // channels, 1))
        self._rows, self._seen = torch.empty(most, channels, dtype=torch.bfloat16, device="cpu"), 0
        self._generator = torch.Generator().manual_seed(0)

    def add(self, rows: Tensor) -> None:
        if rows.shape[1] != self._rows.shape[1]:
            return
        counts = torch.arange(self._seen, self._seen + len(rows), device="cpu")
        drawn = (torch.rand(len(rows), generator=self._generator, device="cpu") * (counts + 1)).long()
        places = counts.where(counts < len(self._rows), drawn)
        # Of rows that draw one place, the last stays. Copied all at once, they would race for it.
        last = torch.full((len(self._rows) + 1,), -1, device="cpu")
        last = last.scatter_reduce_(0, places.clamp(max=len(self._rows)), counts - self._seen, "amax")[:-1]
        self._rows[last >= 0] = rows[last[last >= 0]].bfloat16()
        self._seen += len(rows)

    def correlations(self, most: int) -> tuple[Tensor, bytes]:
        """Each channel's deviation, and its loadings on the main directions. No loadings if the rows are too few."""
        rows = self._rows[: self._seen].float()
        rows -= rows.mean(0)
        deviation, rank = rows.square().mean(0).sqrt(), min(most, rows.shape[1] // 3, len(rows) // 8) // 4 * 4
        if rank < _SPARE or not deviation.isfinite().all():
            return deviation, b""
        rows = (rows / deviation).nan_to_num_(0, 0, 0)
        basis = torch.randn(len(rows), rank + _SPARE, generator=self._generator, dtype=rows.dtype, device="cpu")
        for _ in range(2):
            basis = torch.linalg.qr(rows @ (rows.T @ basis)).Q
        projected = rows.T @ basis
        loadings = projected @ torch.linalg.eigh(projected.T @ projected).eigenvectors[:, -rank:] / len(rows) ** 0.5
        # Most are small, so a byte holds the square root.
        return deviation, (loadings.abs().sqrt() * loadings.sign() * 127).round().clamp(
            -127, 127
        ).char().numpy().tobytes()


def _gains(directions: Tensor, variances: Tensor) -> Tensor:
    """For each column, how far to move it for a unit of earlier error in each direction, if later columns help too."""
    inverse, gains = torch.eye(directions.shape[1], dtype=directions.dtype, device="cpu"), []
    for block, own in reversed(list(zip(directions.split(_BLOCK), variances.split(_BLOCK)))):
        pulled = block @ inverse
        upper = torch.linalg.cholesky((pulled @ block.T + own.diag()).flip(0, 1)).flip(0, 1)
        solved = torch.linalg.solve_triangular(upper, pulled, upper=True)
        inverse = inverse - solved.T @ solved
        gains.append(solved / upper.diagonal()[:, None])
    return torch.cat(gains[::-1])


def compensated_weight(
    weight: Tensor, steps: Tensor, units: Tensor, deviation: Tensor, loadings: Tensor, limits: scales.Limits, isa: Isa
) -> Tensor:
    """As `scales.rounded_weight` gives a linear layer's."""
    spread = deviation.double() / steps
    spread = (spread / spread.square().mean().sqrt()).nan_to_num_(0, 0, 0)
    shares = loadings.double() * loadings.double().abs() / 127**2
    directions = shares * spread[:, None]
    variances = (1 - shares.square().sum(1)).clamp(min=0) * spread.square() + _DAMPING
    # In a second sweep, each column takes its best value beside all the others.
    totals = directions.square().sum(1) + variances
    gains = torch.stack([_gains(directions, variances), directions / totals[:, None]])
    exact = F.pad((weight.float() * steps / units[:, None]).nan_to_num_(0, 0, 0), (0, 0, 0, -len(weight) % ROWS))
    exact = exact.reshape(-1, ROWS, weight.shape[1]).mT.contiguous()
    result = torch.zeros(exact.shape, dtype=torch.int8, device="cpu")
    along, by_sweep, pulls = (View.of_constant(x.float().contiguous()) for x in (directions, gains, variances / totals))
    launch = launch_feedback(
        View.of_constant(exact),
        along,
        by_sweep,
        pulls,
        View.of_constant(result),
        limits.largest,
        limits.chain,
        limits.room,
    )
    Program([launch], [], [], [], isa, thread_count()).run([])
    return result.mT.flatten(0, 1)[: len(weight)].contiguous()
