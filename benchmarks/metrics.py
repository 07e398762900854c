"""The arithmetic behind the reported figures."""

import statistics
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torchweld import Report

# On the relative L2 error. Each is far above what rounding costs, so that no honest peer fails, and zeros give 1.
ERROR_BOUNDS = {"fp32": 5e-4, "fp16": 0.02, "bf16": 0.1, "int8": 0.5}


class WrongAnswer(Exception):
    """The speed of whatever gave it does not count."""


def fallbacks_of(report: "Report") -> list[str]:
    return sorted({f"{'+'.join(step.operators)}: {step.reason}" for step in report.fallbacks})


def relative_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The relative L2 error of the worst output. NaN anywhere gives NaN."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return float("inf")
    pairs = [(ours.astype(np.float64), theirs.astype(np.float64)) for ours, theirs in zip(actual, expected)]
    sizes = [(np.linalg.norm(ours - theirs), np.linalg.norm(theirs)) for ours, theirs in pairs]
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.max([difference and difference / size for difference, size in sizes]))


def require_right(what: str, actual: list[np.ndarray], expected: list[np.ndarray], bound: float) -> float:
    """The error, if it is within the bound."""
    error = relative_error(actual, expected)
    if not error <= bound:  # true of NaN
        raise WrongAnswer(f"{what} gave a wrong answer: its error is {error:.1e}, and the bound is {bound:g}")
    return error


def speed_over(reference_seconds: list[float], seconds: list[float]) -> float:
    """The median of per-round ratios, which cancels the drift that a ratio of medians keeps. Higher is faster."""
    return statistics.median(theirs / ours for theirs, ours in zip(reference_seconds, seconds, strict=True))


def top1_agreement(actual: np.ndarray, expected: np.ndarray) -> float:
    """The share of rows of logits that choose the same class."""
    agree = (actual.argmax(-1) == expected.argmax(-1)) & np.isfinite(actual).all(-1)
    return float(agree.mean())


def embedding_cosine(actual: np.ndarray, expected: np.ndarray, mask: np.ndarray) -> float:
    """The mean cosine between sentence embeddings, each the mean of the tokens that are not padding."""
    ours, theirs = ((tokens.astype(np.float64) * mask[..., None]).sum(1) for tokens in (actual, expected))
    cosines = (ours * theirs).sum(-1) / (np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1))
    return float(cosines.mean())
