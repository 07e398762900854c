"""The optimized models of IPEX 2.x. Unlike torchweld's own, they take half-precision inputs and warn of a fallback."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from .. import _api, _torch
from .._frontend.clone import STAND_IN, StandsForMethod, independent_copy, own_attributes
from .._frontend.forward import Forward
from .._frontend.jobs import JobForward
from .._frontend.python_runs import isa_or_warn
from .._quant.accuracy import Accuracy
from .._quant.recipe import Recipe
from .._settings import Settings

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True, eq=False)
class IpexSettings(Settings):
    autocast: torch.dtype | None = None  # for calls that come without one
    takes_bf16: bool = False
    example: object = None  # from which a model that was never called can be saved
    warned: list[str] = field(default_factory=list)  # one list for all of a model's modules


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


class IpexForward(Forward):
    settings: IpexSettings

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None, settings: IpexSettings) -> None:
        super().__init__(module, replaced, settings)
        self._is_halved = settings.takes_bf16 or settings.autocast is not None
        self._is_quantized = settings.dtype not in (None, torch.bfloat16) or settings.recipe is not None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Dynamo would read the module's own code, which knows nothing of the precision.
        if torch.compiler.is_dynamo_compiling() and (
            self._is_quantized or (self._is_halved and not torch.is_autocast_enabled("cpu"))
        ):
            return self._route_unwatched(args, kwargs)
        return super().__call__(*args, **kwargs)

    def _route(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        if self.settings.observations and torch.is_grad_enabled():
            with torch.no_grad():  # a training step would have no constant layer to observe
                return self._route(args, kwargs)
        if self._is_halved and not torch.is_autocast_enabled("cpu") and (dtype := self._autocast_for(args, kwargs)):
            with torch.autocast("cpu", dtype):
                result = super()._route(args, kwargs)
        else:
            result = super()._route(args, kwargs)
        if self.python.seconds and not (self.settings.warned or self._set_up) and self.settings.isa:
            self._warn(next(iter(self.python.seconds)))
        return result

    def _autocast_for(self, args: Sequence[object], kwargs: dict[str, object]) -> torch.dtype | None:
        """IPEX casts the weights of its copy. These stay in fp32, so autocast makes them meet a bf16 input."""
        if self.settings.autocast:
            return self.settings.autocast
        has_bf16 = any(each.dtype == torch.bfloat16 for each in floats_among((*args, *kwargs.values())))
        weight = next(self.module.parameters(), None) if has_bf16 else None
        return torch.bfloat16 if weight is not None and weight.dtype == torch.float32 else None

    def _warn(self, reason: str) -> None:
        self.settings.warned.append(reason)
        warnings.warn(
            f"some of {type(self.module).__name__} runs uncompiled ({reason}). torchweld.explain(model) says how much",
            RuntimeWarning,
            stacklevel=2,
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
