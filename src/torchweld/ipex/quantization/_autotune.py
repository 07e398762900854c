"""`autotune`: the search behind `max_error`, with the user's own measure of accuracy."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..._quant.error import AccuracyWarning
from ..._quant.recipe import Recipe
from ..._torch import pytree
from ..._tuning.accuracy import RANKING_BATCHES, Trials
from ..._tuning.samples import Sample, copied
from .._models import Model, compiled, settings_for
from .._traced import sample_of
from ._configs import default_static_qconfig, scheme_of
from ._prepared import adopt, prepare_for, prepared_settings, recipe_of

Evaluate = Callable[[nn.Module], float]
_USUAL_SAMPLES = 100


class _Evaluations(Trials):
    """A recipe's score is the accuracy that it loses."""

    def __init__(self, model: nn.Module, samples: Sequence[Sample], evaluate: Evaluate, deadline: float) -> None:
        settings = settings_for(None)
        super().__init__(compiled(model, settings, inplace=False), settings, samples, None)
        self._evaluate, self._deadline = evaluate, deadline
        self.exact = self._accuracy()
        if not math.isfinite(self.exact):
            raise ValueError(f"eval_func gives {self.exact} for the model in fp32")

    def _accuracy(self) -> float:
        with torch.no_grad():
            return float(self._evaluate(self._fast))

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def score(self, recipe: Recipe) -> float:
        self.use(recipe)
        loss = self.exact - self._accuracy()
        return math.inf if math.isnan(loss) else loss


def _sample_of(batch: object) -> Sample:
    """As in IPEX, a pair is the input and its label."""
    inputs = batch[0] if isinstance(batch, (tuple, list)) and len(batch) == 2 else batch
    return Sample((), dict(inputs)) if isinstance(inputs, Mapping) else sample_of(inputs)


def _calibrate(prepared: nn.Module, batches: Iterable[object], count: int) -> None:
    for sample in map(_sample_of, batches):
        sample.run(prepared)
        count -= next((len(x) for x in pytree.tree_leaves(sample) if isinstance(x, torch.Tensor) and x.dim()), 1)
        if count <= 0:
            return


def _calibrated(model: Model, calibrate: Callable[[nn.Module], object]) -> tuple[Model, list[Sample]]:
    """With its first calls, by which layers are ranked."""
    earlier, samples = prepared_settings(model), list[Sample]()
    scheme = earlier[1].scheme if earlier else scheme_of(default_static_qconfig)
    prepared = prepare_for(model, scheme._replace(is_tuned=True), None, inplace=False)

    def keep(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if len(samples) < RANKING_BATCHES:
            samples.append(Sample(*copied((args, kwargs))))

    with prepared.register_forward_pre_hook(keep, with_kwargs=True):
        calibrate(prepared)
    if not samples:
        raise ValueError("autotune's calibration never called the model: calib_dataloader is empty, or calib_func idle")
    return prepared, samples


def _without_types(recipe: Recipe, op_type_dict: Mapping[str, Any]) -> Recipe:
    """Keeps in fp32 the kinds of layer for which that is the only dtype given."""
    exact = {
        name.lower()
        for name, parts in op_type_dict.items()
        if any(part.get("dtype") in ("fp32", ["fp32"]) for part in parts.values())
    }
    ranks = {path: len(layer.weight_shape) - 2 for path, layer in recipe._layers.items()}
    names = {path: {f"conv{rank}d", "conv"} if rank else {"linear"} for path, rank in ranks.items()}
    return recipe.with_precisions({path: "fp32" for path in names if names[path] & exact})


def autotune(
    model: Model,
    calib_dataloader: Iterable[object],
    calib_func: Callable[[nn.Module], object] | None = None,
    eval_func: Evaluate | None = None,
    op_type_dict: Mapping[str, Any] | None = None,
    sampling_sizes: Sequence[int] | None = None,
    accuracy_criterion: Mapping[str, float] | None = None,
    tuning_time: float = 0,
    smoothquant_args: object = None,
) -> Model:
    """A prepared model, with the fewest sensitive layers kept in fp32 for which `eval_func` meets the criterion.

    `eval_func(model)` is an accuracy: higher is better. It calibrates on the largest of the `sampling_sizes`.
    """
    criterion = dict(accuracy_criterion or {"relative": 0.01})
    if len(criterion) != 1 or not criterion.keys() <= {"relative", "absolute"} or not min(criterion.values()) >= 0:
        raise ValueError(f'accuracy_criterion={criterion!r} is not like {{"relative": 0.01}} or {{"absolute": 0.01}}')
    if eval_func is None and accuracy_criterion:
        raise ValueError("accuracy_criterion needs eval_func to measure the accuracy")
    deadline, count = time.monotonic() + (tuning_time or math.inf), max(sampling_sizes or [_USUAL_SAMPLES])
    prepared, samples = _calibrated(model, calib_func or (lambda each: _calibrate(each, calib_dataloader, count)))
    recipe = recipe_of(prepared)
    recipe = recipe and _without_types(recipe, op_type_dict or {})
    adopt(prepared, recipe)
    if recipe and eval_func:
        samples = [sample._replace(reference=sample.run(prepared)) for sample in samples]
        adopt(prepared, _tuned(_Evaluations(prepared, samples, eval_func, deadline), recipe, criterion))
    return prepared


def _tuned(trials: _Evaluations, recipe: Recipe, criterion: Mapping[str, float]) -> Recipe:
    allowed = criterion.get("absolute", 0) + criterion.get("relative", 0) * abs(trials.exact)
    tuned = trials.bounded(recipe, allowed)
    if set(tuned.precisions.values()) == {"fp32"}:
        when = " within tuning_time" if trials.is_late else ""
        warnings.warn(
            f"autotune could not meet accuracy_criterion={criterion} with any layer quantized{when}, so all stay in "
            f"fp32, where eval_func gives {trials.exact:.4g}",
            AccuracyWarning,
            stacklevel=3,
        )
    return tuned
