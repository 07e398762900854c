"""Inductor does not know the device. It gets the forward and backward graphs as CPU graphs, over the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from ... import _torch
from .._amp.switches import switches
from .memory import CPU, NAME, on_device, on_host
from .operators import aten


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == NAME


def _retarget(module: GraphModule) -> None:
    def retargeted(value: object) -> Any:
        return CPU if isinstance(value, torch.device) and value.type == NAME else value

    for node in module.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), retargeted)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # the CPU's strides may not be those that were traced
        elif node.op == "get_attr" and _is_on_device(constant := getattr(module, node.target)):
            setattr(module, node.target, on_host(constant))
    module.recompile()


def _on_cpu(module: GraphModule, options: dict[str, Any]) -> Any:
    results = module.graph.output_node().args[0]
    goes_up = [isinstance(node, torch.fx.Node) and _is_on_device(node.meta.get("val")) for node in results]  # type: ignore[union-attr]
    compiled = None

    def run(*inputs: Any) -> list[Any]:
        nonlocal compiled
        if compiled is None:  # only now, when tensors are no longer fake
            _retarget(module)
            compiled = torch.compile(module, options=options)
        aliases = [on_host(value) if _is_on_device(value) else value for value in inputs]
        given = {id(alias): value for alias, value in zip(aliases, inputs)}
        with torch.no_grad():
            outputs = compiled(*aliases)
        return [
            value if not is_up else given[id(value)] if id(value) in given else on_device(value, switches.auto_dnnl)
            for value, is_up in zip(outputs, goes_up)
        ]

    return torch.compiler.disable(run)


def register() -> None:
    original = _torch.INDUCTOR_BACKEND.get()

    def compile_graph(self: Any, module: GraphModule, examples: Sequence[Any], **kwargs: object) -> Any:
        if not any(_is_on_device(node.meta.get("example_value")) for node in module.graph.nodes):
            return original(self, module, examples, **kwargs)
        return _torch.aot_backend(lambda graph: _on_cpu(graph, dict(self.config)))(module, examples)

    _torch.INDUCTOR_BACKEND.set(compile_graph)
