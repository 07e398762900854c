"""The optimized models of IPEX 2.x. Unlike torchweld's own, they take half-precision inputs and warn of a fallback."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from .. import _api, _torch
from .._frontend.clone import STAND_IN, StandsForMethod, independent_copy, own_attributes
from .._frontend.forward import Attempt, Forward, forwards_of
from .._frontend.io.arguments import Arguments
from .._frontend.jobs import JobForward
from .._frontend.python_runs import isa_or_warn
from .._quant.accuracy import Accuracy
from .._quant.recipe import Recipe
from .._serialize.loading import LoadedModel
from .._settings import Settings
from .._torch import pytree

Model = TypeVar("Model", bound=nn.Module)
CASTABLE = frozenset({torch.float32, torch.bfloat16, torch.float16})
_LAYERS = frozenset({"addmm", "mm", "bmm", "convolution"})


@dataclass(frozen=True, eq=False)
class IpexSettings(Settings):
    autocast: torch.dtype | None = None  # for calls that come without one
    takes_bf16: bool = False
    example: object = None  # from which a model that was never called can be saved
    warned: list[str] = field(default_factory=list)  # one list for all of a model's modules

    @property
    def is_quantized(self) -> bool:
        return self.dtype not in (None, torch.bfloat16) or self.recipe is not None


def settings_for(
    dtype: torch.dtype | None, weights: torch.dtype | None = None, recipe: Recipe | None = None, example: object = None
) -> IpexSettings:
    """`dtype` is IPEX's option of that name. `weights` or a recipe quantizes the layers."""
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(
            f"dtype={dtype!r} is not torch.float32, torch.bfloat16 or torch.float16. For int8, use ipex.quantization"
        )
    lowered = weights or (dtype if dtype == torch.bfloat16 and recipe is None else None)
    return IpexSettings(
        isa_or_warn(),
        dtype=lowered,
        recipe=recipe,
        accuracy=Accuracy() if lowered or recipe else None,
        autocast=dtype if dtype == torch.float16 else None,
        takes_bf16=dtype == torch.bfloat16,
        example=example,
    )


def floats_among(values: Sequence[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield from (value,) if value.is_floating_point() else ()
        elif isinstance(value, (tuple, list, Mapping)):
            yield from floats_among([*value.values()] if isinstance(value, Mapping) else value)


def cast_floats(tree: object, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.dtype in CASTABLE else each, tree)


class IpexForward(Forward):
    settings: IpexSettings

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None, settings: IpexSettings) -> None:
        super().__init__(module, replaced, settings)
        self.example = None if settings.module_path else settings.example  # from which the model can be saved
        self._is_halved = settings.takes_bf16 or settings.autocast is not None
        self._is_quantized = settings.is_quantized

    @functools.cached_property
    def _weight(self) -> torch.Tensor | None:
        """Read late, since a module that is being copied or unpickled is still empty."""
        return next(self.module.parameters(), None) if self.settings.takes_bf16 else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_autocast = torch.is_autocast_enabled("cpu")
        # Dynamo would read the module's own code, which knows nothing of the precision. It refuses recurrent layers.
        if torch.compiler.is_dynamo_compiling() and (
            self._is_quantized or self._recurrent is not None or (self._is_halved and not is_autocast)
        ):
            return self._call_unwatched(args, kwargs)
        if is_autocast and self._recurrent is not None and self._is_halved:
            # Its kernels are fp32's, and torch's own in half precision raise on many CPUs.
            with torch.autocast("cpu", enabled=False):
                args, kwargs = cast_floats((args, kwargs), next(self.module.parameters()).dtype)
                return super().__call__(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    @_torch.disable_dynamo
    def _call_unwatched(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        return self(*args, **kwargs)

    def _route(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        if self.settings.observations and torch.is_grad_enabled():
            with torch.no_grad():  # a training step would have no constant layer to observe
                return self._route(args, kwargs)
        if self._is_halved and not torch.is_autocast_enabled("cpu") and (dtype := self._autocast_for(args, kwargs)):
            if self._recurrent is not None:
                args, kwargs = cast_floats((args, kwargs), next(self.module.parameters()).dtype)
            with torch.autocast("cpu", dtype, enabled=self._recurrent is None):
                result = super()._route(args, kwargs)
        else:
            result = super()._route(args, kwargs)
        if self.python.seconds and not self._set_up:
            self._warn("runs uncompiled", next(iter(self.python.seconds)))
        return result

    def _autocast_for(self, args: Sequence[object], kwargs: dict[str, object]) -> torch.dtype | None:
        """IPEX casts the weights of its copy. These keep their dtype, so autocast makes them meet another."""
        if self.settings.autocast or self._weight is None:
            return self.settings.autocast
        own = self._weight.dtype
        differs = any(each.dtype != own and each.dtype in CASTABLE for each in floats_among((*args, *kwargs.values())))
        return torch.bfloat16 if differs and own in CASTABLE else None

    def _first_call(self, key: Hashable, cause: str, given: Arguments) -> Attempt:
        attempt = super()._first_call(key, cause, given)
        if self._is_quantized and self._trains():
            self._warn("is not quantized", "it is in train mode: call .eval()")
        variant = attempt.compiled and attempt.compiled.latest
        for plan in variant.executable.plans.values() if variant and not self.settings.observations else ():
            left = [each for each in plan.placements if each.engine == "aten" and "is empty" not in each.reason]
            if left and (len(left) == len(plan.placements) or any(_LAYERS & set(each.operators) for each in left)):
                self._warn("runs uncompiled", plan.fallback)
        return attempt

    def _warn(self, what: str, reason: str) -> None:
        if what not in self.settings.warned and self.settings.isa:
            self.settings.warned.append(what)
            name = type(self.module).__name__
            warnings.warn(
                f"some of {name} {what} ({reason}). See torchweld.explain(model)", RuntimeWarning, stacklevel=2
            )


class _IpexJobForward(JobForward, IpexForward):
    pass


class Method(StandsForMethod):
    """A method that one model gains."""

    def __init__(self, function: Callable[..., Any], model: nn.Module) -> None:
        self._function, self._model = function, model

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._function(self._model, *args, **kwargs)


def compiled(model: Model, settings: IpexSettings, inplace: bool) -> Model:
    """It shares the model's parameters."""
    _api.check_model(model)
    original = getattr(model, _torch.COMPILED_ORIGINAL, model)
    fast = original if inplace else independent_copy(original)
    for module in fast.modules() if inplace else ():
        attributes = own_attributes(module)  # it may have been optimized before
        vars(module).clear()
        vars(module).update(attributes)
    _api.install_all(fast, settings, IpexForward, _IpexJobForward)
    return fast  # type: ignore[return-value]


def forward_of(target: object) -> IpexForward | None:
    """Of a model from `optimize`, `prepare` or `convert`."""
    forward = vars(target).get(STAND_IN) if isinstance(target, nn.Module) else target
    return forward if isinstance(forward, IpexForward) else None


def optimized(model: Model, dtype: torch.dtype | None, inplace: bool, example: object = None) -> Model:
    """A model that was converted before stays quantized."""
    _api.check_model(model)
    if isinstance(model, LoadedModel):
        return model
    parts = {path: each.settings for path, each in forwards_of(model).items() if isinstance(each, IpexForward)}
    earlier = parts[""] if "" in parts and parts[""].is_quantized else None
    if not earlier and (path := next((path for path, each in parts.items() if each.is_quantized), None)):
        warnings.warn(
            f"{path!r} was quantized by itself, and is not in the new model: prepare and convert the whole model",
            RuntimeWarning,
            stacklevel=3,
        )
    settings = settings_for(dtype, *((earlier.dtype, earlier.recipe) if earlier else (None, None)), example)
    return compiled(model, settings, inplace)
