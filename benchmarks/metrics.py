"""The arithmetic behind the reported figures."""

import statistics

import numpy as np


def relative_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The relative L2 error of the worst output. NaN anywhere gives NaN."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return float("inf")
    pairs = [(ours.astype(np.float64), theirs.astype(np.float64)) for ours, theirs in zip(actual, expected)]
    return float(np.max([np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs]))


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
