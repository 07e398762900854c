"""The arithmetic of int8: how inputs are scaled and weights rounded. Weights have the axes (out, in, *taps)."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# 1 spends all precision on the input's channels, and 0 on the weights'. Scaling each token helps the input already.
PER_TOKEN_BALANCE, _CAUTIOUS_BALANCE, _USUAL_BALANCE, _AMPLE_BALANCE = 0.35, 0.2, 0.3, 0.65
_SIZE_POWER, _NORM_POWER = 0.22, 0.56  # a quarter and a half in theory, moved a little by trials
# A channel that was quiet during calibration may not stay so.
_LEAST_SHARE = 0.02
_LEAST_EFFECT = 0.1  # of the strongest channel's. With more, a channel is not quiet: it is only in other units.
_SCANT_COUNT, _AMPLE_COUNT, _MOST_HEADROOM = 5_000, 200_000, 1.5
# In 16-bit sums, inputs and weights share the bits. A row that is scaled as it comes can spare some for the weights.
CHAINED_TOKEN_TOP = 215


class Limits(NamedTuple):
    """What a dot instruction can take without overflow."""

    largest: int  # weight
    chain: int = 1  # how many pairs of products share a 16-bit sum
    top: int = 255  # the largest input

    @property
    def room(self) -> float:
        """For the weights of one sign in a chain. Inputs are never negative, so those are the worst case."""
        return 0x7FFF // self.top if self.chain > 1 else math.inf


def _by_group(weight: Tensor, groups: int) -> Tensor:
    """As (group, out, in, tap)."""
    return weight.float().reshape(groups, len(weight) // groups, weight.shape[1], -1)


def floored(sizes: Tensor) -> Tensor:
    largest = sizes.max()
    return sizes.clamp(min=largest * _LEAST_SHARE) if largest > 1e-30 else torch.ones_like(sizes)


def _floored_beside(sizes: Tensor, factors: Tensor) -> Tensor:
    """Of a channel's inputs or its weights, where `factors` are those of the other. Their product is its effect."""
    effects = sizes.double() * factors
    enough = (effects.max() * _LEAST_EFFECT / factors).float()
    return floored(sizes).minimum(sizes.maximum(enough).where(enough > 1e-30, math.inf))


def headroom(count: int) -> float:
    """For a range that was taken from `count` values. The greatest of a long tail grows with their logarithm."""
    return min(max(math.log(_AMPLE_COUNT) / math.log(count + 2), 1), _MOST_HEADROOM)


def static_balance(count: int) -> float:
    """A low balance leaves room above the quiet channels, which they need less the more values gave their ranges."""
    if not count:  # the recipe does not say
        return _USUAL_BALANCE
    trust = min(math.log(max(count, _SCANT_COUNT) / _SCANT_COUNT) / math.log(_AMPLE_COUNT / _SCANT_COUNT), 1)
    return _CAUTIOUS_BALANCE + trust * (_AMPLE_BALANCE - _CAUTIOUS_BALANCE)


def sparse_zero_point(low: Tensor, high: Tensor, mean: Tensor) -> int | None:
    """For an input that is mostly near zero and has a long tail above, as after an activation. None for any other.

    Such values round well only if zero is one of the levels, so they must not be centred.
    """
    if not (low.abs() + mean.abs()).sum() < 0.35 * high.sum():
        return None
    # A row seldom nears the top of the range, and often its bottom.
    below = (-low).clamp(min=0).sum()
    return min(max(round(1.8 * 255 * (below / (below + high.sum())).item()), 16), 127)


def input_steps(reach: Tensor, levels: int, balance: float, weights: Sequence[Tensor], groups: Sequence[int]) -> Tensor:
    """What one unit stands for in each input channel, such that every channel's `reach` fits in `levels` units.

    The steps end up in the weights, so a channel's precision is weighed against theirs.
    """
    filters = [_by_group(weight, count).abs().amax(3) for weight, count in zip(weights, groups)]
    is_depthwise = all(weight.shape[1] == 1 for weight in weights)
    if not is_depthwise:
        filters = [each / each.amax(2, keepdim=True).clamp(min=1e-30) for each in filters]
    sizes = torch.stack([each.amax(1).flatten() for each in filters]).amax(0)
    reach, sizes = _floored_beside(reach, sizes), _floored_beside(sizes, reach)
    if is_depthwise:
        return reach / levels  # each filter has its own scale, so there is nothing to weigh
    steps = reach**balance / sizes ** (1 - balance)
    return steps * (reach / steps).max() / levels


def token_steps(reach: Tensor, deviation: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """As `input_steps`, for linear layers whose input has a scale for each row, and of which more is known.

    The inputs' errors grow with a channel's step times its weights, and the weights' with its size over its step.
    """
    columns = [(weight.float() / weight.abs().max().float().clamp(min=1e-30)).square().sum(0) for weight in weights]
    norms = torch.stack([each / each.mean().clamp(min=1e-30) for each in columns]).mean(0).sqrt()
    reach, deviation = _with_usual_effect(reach, norms), _with_usual_effect(deviation, norms)
    steps = _floored_beside(deviation, norms) ** _SIZE_POWER / _floored_beside(norms, reach) ** _NORM_POWER
    reach = _floored_beside(reach, norms)
    steps *= reach**_SIZE_POWER
    return steps * (reach / steps).max()


def _with_usual_effect(sizes: Tensor, norms: Tensor) -> Tensor:
    """Nothing is known of a channel that never moved during calibration, so it is taken to be like the others."""
    effects = (sizes * norms)[sizes > 0]
    guesses = (effects.median() / norms).nan_to_num(0).clamp(max=sizes.max())
    return sizes.where(sizes > 0, guesses)


def _absorbed(weight: Tensor, steps: Tensor | None, groups: int) -> Tensor:
    grouped = _by_group(weight, groups)
    return grouped if steps is None else grouped * steps.view(groups, 1, -1, 1)


def filter_steps(
    weight: Tensor, steps: Tensor | None, groups: int, limits: Limits, is_fed_back: bool = False
) -> Tensor:
    """What one unit of a sum stands for in each output channel. NaN or infinity among the weights shows here."""
    filters = _absorbed(weight, steps, groups).flatten(0, 1)
    units = filters.abs().amax((1, 2)) / limits.largest
    if limits.chain == 1:
        return units
    # Rounding adds up to a half to each weight, or up to one where it keeps the sum of the taps.
    # Rounding with feedback keeps within the room by itself.
    margin = 1 if is_fed_back else limits.chain * (1 if filters.shape[2] == 1 else 2)
    return torch.maximum(units, _largest_chain(filters, limits.chain) / (limits.room - margin))


def _largest_chain(filters: Tensor, chain: int) -> Tensor:
    """The greatest sum of weights of one sign among those that share 16 bits: one pair from each of `chain` lanes."""
    whole = F.pad(filters, (0, 0, 0, -filters.shape[1] % (4 * chain))).unflatten(1, (-1, chain, 2, 2))
    one_sign = (_chain_sums(whole.abs()) + _chain_sums(whole).abs()) / 2
    return one_sign.amax((1, 2, 3))


def _chain_sums(whole: Tensor) -> Tensor:
    """Over axes 2 and 4. torch's own sum is very slow over such short axes."""
    first, second = functools.reduce(torch.add, whole.unbind(2)).unbind(3)
    return first + second


def rounded_weight(weight: Tensor, steps: Tensor | None, groups: int, largest: int, units: Tensor) -> Tensor:
    exact = (_absorbed(weight, steps, groups) / units.view(groups, -1, 1, 1)).nan_to_num_(0, 0, 0)
    whole = _keeping_sums(exact) if exact.shape[3] > 1 else exact.round_()
    return whole.clamp_(-largest, largest).to(torch.int8).reshape(weight.shape)


def _keeping_sums(exact: Tensor) -> Tensor:
    """Rounds so that the errors of each channel's taps cancel, since neighbouring pixels are alike.

    The taps that were nearest to a half go the other way, as in SQuant (Guo and others, 2022).
    """
    whole = exact.round()
    errors = whole - exact
    excess = errors.sum(3, keepdim=True).round_()
    most = int(excess.abs().max()) if excess.numel() else 0
    places = errors.mul_(excess.sign()).topk(most).indices
    return whole.scatter_add_(3, places, -excess.sign() * (torch.arange(most, device="cpu") < excess.abs()))


def response(weight: Tensor, level: Tensor, groups: int) -> Tensor:
    """Each output channel's sum when every input channel stays at its `level`."""
    return _absorbed(weight, level, groups).sum((2, 3)).flatten()


def rounding_offset(weight: Tensor, rounded: Tensor, steps: Tensor, units: Tensor, mean: Tensor, groups: int) -> Tensor:
    """What rounding the weights takes from each output channel, on average. It is added to the bias."""
    return response(weight, mean, groups) - response(rounded, mean / steps, groups) * units


def row_sums(rounded: Tensor) -> Tensor:
    return rounded.sum(1, dtype=torch.int32).float()
