"""`load`, and the module that it gives."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._backends.constants import RunInEager
from .._codegen.isa import Isa
from .._frontend.clone import STAND_IN
from .._frontend.forward import Forward
from .._frontend.io.arguments import check_tensor
from .._frontend.python_runs import NO_ISA, TRANSFORMED, is_transformed, isa_or_warn, timed
from .._plan.running import plain_torch
from .._plan.store import MAX_PLANS
from .._progress import working
from .._quant.accuracy import Accuracy
from .._settings import Settings
from .format.calls import pattern_of
from .format.container import ModelFile
from .format.document import PRECISIONS, decode_document
from .format.errors import blaming, require
from .generation.generate import Generate
from .generation.steps import Steps
from .matching import Match, Matcher, current_modes
from .meter import LoadedMeter
from .packed import PackedWeights
from .runner import Context, Runner
from .sentences.methods import TextMethods


def load(path: str | os.PathLike[str]) -> nn.Module:
    """The model that `save` wrote, for inference. It needs neither the model's source nor its libraries.

    Raises `ModelFileError` if the file is cut, altered, newer than this torchweld or past a limit.
    """
    return open_model(os.fspath(path), None, LoadedForward)


def open_model(path: str, digest: bytes | None, kind: type[LoadedForward]) -> LoadedModel:
    isa = isa_or_warn()
    with working(f"Loading {path}"), blaming(path), plain_torch():
        file = ModelFile(path)
        require(digest in (None, file.digest), "it was replaced after the model that is being copied was loaded")
        model = LoadedModel()
        forward = kind(model, file, isa)
    vars(model).update({"forward": forward, STAND_IN: forward})
    if forward.document.generation and forward.steps:
        vars(model)["generate"] = Generate(forward.document.generation, forward.steps, file.digest)
    if forward.document.texts:
        vars(model).update(TextMethods(forward.document.texts, model).by_name())
    return model.eval()


class LoadedModel(nn.Module):
    """Its weights stay in the file and the cache. Its only buffers are those that `forward` updates."""

    device = torch.device("cpu")  # for `inputs.to(model.device)`

    def forward(self, *args: object, **kwargs: object) -> Any:
        raise TypeError("a loaded model is optimized already: call what torchweld.load returned")

    def train(self, mode: bool = True) -> LoadedModel:
        if mode:
            raise RuntimeError("a loaded model is for inference: train the original, and save it again")
        return super().train(False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"a loaded model has no {name!r}: the file holds graphs alone. For the model's other methods and "
                "attributes, use torchweld.optimize on the original"
            ) from None

    def extra_repr(self) -> str:
        return vars(self)[STAND_IN].summary() if STAND_IN in vars(self) else ""

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a spawned worker opens the same file, and so shares the packed weights."""
        forward = vars(self)[STAND_IN]
        return _reopen, (forward.file.path, forward.file.digest, self.state_dict(), type(forward))


def _reopen(path: str, digest: bytes, buffers: dict[str, torch.Tensor], kind: type[LoadedForward]) -> LoadedModel:
    model = open_model(path, digest, kind)
    model.load_state_dict(buffers)
    return model


class LoadedForward(Forward):
    """As a `Forward`, it is understood by `explain`, `warmup` and `recipe_of`."""

    def __init__(self, module: nn.Module, file: ModelFile, isa: Isa | None) -> None:
        self.file, self.document = file, decode_document(file.document(), file.read, file.check, file.name)
        document = self.document
        settings = Settings(
            isa, document.engine, PRECISIONS[document.precision], document.recipe, tables=document.tables
        )
        figure = document.figure and document.figure._replace(measured_on=f"{document.figure.measured_on}, when saved")
        accuracy = Accuracy(figure.error if figure else None) if settings.lowers_precision else None
        super().__init__(module, None, replace(settings, accuracy=accuracy))
        self.saved_figure = figure
        self._packed = PackedWeights(file.digest, isa) if isa else None
        context = Context(self.settings, file, self._packed, self._lock, self.python, self.strict_mode)
        self.runners = [Runner(saved, number, context) for number, saved in enumerate(document.traces)]
        self.steps = document.generation and Steps(document.generation, len(self.runners), context)
        for runner in self.runners:
            traced, inputs = runner.saved.trace, len(runner.saved.inputs)
            runner.meter = LoadedMeter(accuracy, traced, inputs, document.name, figure) if accuracy else None
        self.matcher = Matcher(document.signature, self.runners)
        self._matches: dict[Hashable, Match] = {}
        self._kept: dict[str, torch.Tensor] = {}
        self._buffers = {key: _add_buffer(module, key, self._read(key)) for key in document.changing}
        for runner in self.runners:
            self._keep(dict(runner.saved.weights) if isa is None else runner.returned_weights)

    def _read(self, key: str) -> torch.Tensor:
        return self.file.read(key, self.document.tensors[key])

    def _keep(self, keys: Iterable[str]) -> None:
        self._kept |= {key: self._read(key) for key in keys if key not in self._buffers and key not in self._kept}

    def _state_tensor(self, key: str) -> torch.Tensor | None:
        if key not in self._buffers:
            return self._kept.get(key)
        tensor, spec = getattr(*self._buffers[key]), self.document.tensors[key]
        if (
            not isinstance(tensor, torch.Tensor)
            or not tensor.is_cpu
            or (tensor.shape, tensor.dtype, tensor.stride()) != spec
        ):
            raise ValueError(
                f"the buffer {key!r} must keep the shape, dtype, strides and device that it was saved with"
            )
        return tensor

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (
            self._route_unwatched(args, kwargs) if torch.compiler.is_dynamo_compiling() else self._route(args, kwargs)
        )

    def _route(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        key, match, values = self._prepare(args, kwargs)
        runner = match.runner
        if self._packed is None or is_transformed():
            reason = TRANSFORMED if self._packed else NO_ISA
        else:
            try:
                plan = runner.find(key)
                if plan is None:
                    with self._lock:
                        plan = runner.plan(key, values, match.sizes)
                if plan.fallback:
                    self.strict_mode.permit_fallback(plan.fallback)
                return timed(runner.run_measured, plan, values)
            except RunInEager as error:
                reason = str(error)
        # Outside the handler, so that an error of ATen's comes alone.
        return self.python.run(reason, runner.run, (runner.interpreter(match.sizes), values), {}, may_be_bad=True)

    def _prepare(self, args: Sequence[object], kwargs: dict[str, Any]) -> tuple[Hashable, Match, list[Any]]:
        """A key for the call's plan, its trace, and the tensor at each position or None for a weight in the file."""
        tensors: list[torch.Tensor] = []
        bound = self.document.signature.bind(args, kwargs)
        pattern = pattern_of(bound, tensors)
        for tensor in tensors:
            _check_input(tensor)
        firsts: dict[int, int] = {}
        geometry = [(x.dtype, x.shape, x.stride(), firsts.setdefault(id(x), len(firsts))) for x in tensors]
        key = pattern, current_modes(), torch.get_num_threads(), *geometry
        match = self._matches.get(key)
        if match is None:
            match = self.matcher.match(bound, pattern, tensors)
            self._matches = dict([*list(self._matches.items())[1 - MAX_PLANS :], (key, match)])
        weights = match.runner.saved.weights
        state = (
            [self._state_tensor(name) for name, _ in weights] if self._buffers or self._kept else [None] * len(weights)
        )
        return key, match, [*(tensors[place] for place in match.places), *state]

    def in_aten(self, args: Sequence[object], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """The call on the saved graph in ATen, with all weights in memory: what to compare speed and answers with."""
        _, match, values = self._prepare(args, kwargs)
        values[len(match.places) :] = [self._read(name) for name, _ in match.runner.saved.weights]
        interpreter = match.runner.interpreter(match.sizes)
        return lambda: match.runner.run(interpreter, values)

    def contents(self) -> tuple[bytes, dict[str, torch.Tensor]]:
        """To save again, with the buffers as they are now."""
        buffers: dict[str, Any] = {key: self._state_tensor(key) for key in self._buffers}
        return self.file.document(), self.file.stored_tensors() | buffers

    def summary(self) -> str:
        calls = [*dict.fromkeys(map(self.matcher.describe, self.runners)), *["generate"] * bool(self.steps)]
        calls += [self.document.texts.method] if self.document.texts else []
        return "\n".join((f"{self.document.name} in {self.document.precision}, from {self.file.name}", *calls))

    def compiled(self) -> list[Any]:
        return [*self.runners, *(self.steps.runners() if self.steps else ())]

    def tensors(self) -> list[torch.Tensor]:
        return []


def _check_input(tensor: torch.Tensor) -> None:
    try:
        check_tensor(tensor)
    except RunInEager as error:
        raise ValueError(str(error)) from None
    if not tensor.is_cpu:
        raise ValueError(f"a loaded model takes CPU tensors, not one on {tensor.device}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("a loaded model gives no gradients: detach the input, or call it under torch.no_grad()")


def _add_buffer(module: nn.Module, path: str, tensor: torch.Tensor) -> tuple[nn.Module, str]:
    """Under its old path, so that it can be read and reset as before."""
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in vars(module)[_torch.MODULES]:
            module.add_module(parent, nn.Module())
        module = module.get_submodule(parent)
    module.register_buffer(name, tensor)
    return module, name
