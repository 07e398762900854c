"""The functions that users call."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import nn

from . import _torch
from ._frontend import backend, figures, timings
from ._frontend.clone import independent_copy
from ._frontend.drivers import drivers_of, install_drivers
from ._frontend.forward import Forward, forwards_of, install
from ._frontend.guards.weights import reread
from ._frontend.jobs import JobDriver, JobForward
from ._frontend.python_runs import isa_or_warn
from ._integrations import sentences
from ._profile.report import Report
from ._progress import KINDS, working
from ._quant.accuracy import Accuracy, Figure
from ._quant.error import warn_if_large
from ._quant.observers import OBSERVERS
from ._quant.recipe import DTYPES, Recipe
from ._settings import ENGINES, Settings
from ._tuning.accuracy import Trials
from ._tuning.calibration import calibrate, check_recipe, retarget
from ._tuning.warmup import warm_up

_Model = TypeVar("_Model", bound=nn.Module)
_MEASURED_BATCHES = 16  # when there is no bound to meet


def optimize(
    model: _Model,
    *,
    dtype: torch.dtype | None = None,
    calibration: Iterable[Any] | None = None,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    max_error: float | None = None,
    metric: Callable[[Any, Any], float] | None = None,
    observer: str = "min_max",
    engine: str = "auto",
) -> _Model:
    """A model of the same class, on the same parameters and buffers, that runs on generated kernels.

    It is compiled at its first call, and takes inputs of any shape. `model` is left as it is.

    dtype: `torch.bfloat16`, `torch.int8` or `torch.int4` lowers the precision of linear and convolution layers.
    calibration: batches, each a tensor, a tuple of arguments or a dict of keywords. int8 convolutions need them.
        A sentence-transformers model takes texts.
    recipe: the result of an earlier calibration, or its file, in place of `calibration`.
    max_error: keeps the most sensitive layers in fp32 until the error on the calibration data is at most this.
    metric: `metric(fp32_output, output)` is a batch's error, in place of relative L2. Lower is better.
    observer: "min_max", "moving_average" or "histogram".
    engine: "native", "onednn" or "aten" for the layers. "auto" is native, but oneDNN for bf16 and int8 on AMX.
    """
    check_model(model)
    _check_options(dtype, calibration is not None, recipe is not None, max_error, metric, observer, engine)
    fast = independent_copy(getattr(model, _torch.COMPILED_ORIGINAL, model))
    if recipe is not None:
        recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
        check_recipe(recipe, fast)
    settings = Settings(isa_or_warn(), engine, None if dtype == torch.float32 else dtype, recipe)
    settings = replace(settings, accuracy=Accuracy()) if settings.lowers_precision else settings
    install_all(fast, settings, Forward, JobForward)
    if calibration is not None:
        _calibrate(fast, settings, calibration, observer, max_error, metric)
    return fast  # type: ignore[return-value]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"optimize takes a torch.nn.Module, not {type(model).__name__}; "
            'for a function, use torch.compile(function, backend="torchweld")'
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("optimize cannot read TorchScript: pass the module that it was scripted or traced from")


def install_all(fast: nn.Module, settings: Settings, kind: type[Forward], job_kind: type[JobForward]) -> None:
    job = sentences.job_of(fast)
    if job and sentences.offer_only_result(fast):
        install(fast, settings, job_kind)
        vars(fast).setdefault(job.method, JobDriver(fast, job.method))
    else:
        install(fast, settings, kind)
    install_drivers(fast)


def _check_options(
    dtype: object, calibrates: bool, has_recipe: bool, max_error: object, metric: object, observer: str, engine: str
) -> None:
    choices: dict[str, tuple[object, tuple[object, ...]]] = {
        "dtype": (dtype, (torch.float32, *DTYPES.values())),
        "observer": (observer, tuple(OBSERVERS)),
        "engine": (engine, ENGINES),
    }
    for name, (value, allowed) in choices.items():
        if value not in allowed:
            raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, allowed))}")
    is_bound = max_error is None or (isinstance(max_error, Real) and float(max_error) >= 0)
    mistakes = {
        "pass calibration= or recipe=, not both": calibrates and has_recipe,
        "calibration= needs dtype=torch.int8, torch.int4 or torch.bfloat16": calibrates
        and dtype in (None, torch.float32),
        "a recipe sets each layer's precision, so dtype=torch.float32 contradicts it": has_recipe
        and dtype == torch.float32,
        "max_error= needs calibration= to measure the error on": max_error is not None and not calibrates,
        f"max_error={max_error!r} is not a number of zero or more": not is_bound,
        "metric= needs max_error= as its bound": metric is not None and max_error is None,
        "metric= must be a function of (fp32_output, output)": metric is not None and not callable(metric),
    }
    for message, made in mistakes.items():
        if made:
            raise ValueError(message)


def _calibrate(
    fast: nn.Module,
    settings: Settings,
    batches: Iterable[Any],
    observer: str,
    bound: float | None,
    metric: Callable[[object, object], float] | None,
) -> None:
    keep = _MEASURED_BATCHES if bound is None else None
    recipe, samples, suspects = calibrate(fast, settings, batches, observer, keep)
    trials = Trials(fast, settings, samples, metric)
    if suspects:
        recipe = trials.with_bf16_if_better(recipe, suspects)
    if bound is not None:
        recipe = trials.bounded(recipe, bound)
        trials.warn_if_exact(recipe, bound)
    with working("Measuring the error"):
        error = trials.relative_error(recipe)
    retarget(fast, replace(settings, recipe=recipe))
    count = f"{len(samples)} batch{'es' * (len(samples) > 1)}"
    figures.adopt(fast, Figure(error, f"the calibration data ({count})"))
    if bound is None:
        warn_if_large(error, "on the calibration data")


def recipe_of(fast: nn.Module) -> Recipe:
    """What calibration found, to save and pass back as `recipe=`."""
    _require_optimized(fast, "recipe_of")
    for forward in forwards_of(fast).values():
        if forward.settings.recipe is not None:
            return forward.settings.recipe
    raise ValueError("this model has no recipe: it was optimized without calibration= or recipe=")


def refresh(fast: nn.Module) -> None:
    """Makes the next call read the model afresh. Only a write through a raw pointer can need it."""
    _require_optimized(fast, "refresh")
    reread([*fast.parameters(), *fast.buffers()])
    for forward in forwards_of(fast).values():
        reread(forward.tensors())
        forward.forget_traces()


def warmup(fast: nn.Module, examples: Iterable[Any], *, strict: bool = False) -> None:
    """Captures, compiles and packs ahead of traffic, by calling the model without gradients on each example.

    examples: batches, each a tensor, a tuple of arguments or a dict of keywords. Keywords that include
        `max_new_tokens` go to `generate`.
    strict: from now on, a call that needs a capture or a fallback raises `StrictError`. So do the examples.
    """
    _require_optimized(fast, "warmup")
    if strict and not forwards_of(fast):
        raise TypeError("strict=True takes a model from torchweld.optimize(model): torch.compile captures by itself")
    warm_up(fast, examples, strict)


def explain(fast: nn.Module) -> Report:
    """The steps of the calls so far, with the engine that ran each and its share of the time."""
    _require_optimized(fast, "explain")
    forwards = forwards_of(fast)
    steps = [step for path, forward in forwards.items() for step in timings.forward_steps(forward, path)]
    steps += [step for driver in drivers_of(fast) for step in timings.driver_steps(driver)]
    settings = [forward.settings for forward in forwards.values()]
    captures = sum(forward.strict_mode.captures for forward in forwards.values())
    for graph, compiled in backend.graphs_of(fast):
        captures += graph.strict_mode.captures
        steps += timings.graph_steps(graph, compiled)
        settings.append(graph.settings)
    accounts = {id(each.spent): each.spent for each in settings}.values()
    figure, accuracies = figures.figure_of(fast), figures.accuracies_of(fast)
    return Report(
        steps=timings.with_shares(steps),
        isa=next((each.isa.name for each in settings if each.isa), "none"),
        error=figure.error if figure else None,
        measured_on=figure.measured_on if figure else "",
        clipping={path: share for each in accuracies for path, share in each.clipped_shares().items()},
        clipped_calls=sum(each.clipped_calls for each in accuracies),
        watched_calls=sum(each.watched_calls for each in accuracies),
        captures=captures,
        preparation={kind: sum(each[kind] for each in accounts) for kind in KINDS},
    )


def _require_optimized(fast: object, caller: str) -> None:
    if not isinstance(fast, nn.Module) or not (forwards_of(fast) or backend.is_compiled(fast)):
        raise TypeError(
            f'{caller} takes a model from torchweld.optimize(model) or torch.compile(model, backend="torchweld"), '
            f"not this {type(fast).__name__}"
        )
