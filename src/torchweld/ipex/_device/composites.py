"""Composite operators that choose their kernels by device. They run on the CPU, to get its choice."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .autocast import uncast
from .memory import CPU, device
from .operators import AUTOGRAD_KEY, BACKEND_KEY, Kernel, Operator, aten
from .plain import plain_kernel

_CHOOSING = (
    *(aten.lstm.input, aten.lstm.data, aten.gru.input, aten.gru.data, aten.lstm_cell.default, aten.gru_cell.default),
    *(aten.rnn_tanh.input, aten.rnn_tanh.data, aten.rnn_relu.input, aten.rnn_relu.data),
    aten.scaled_dot_product_attention.default,
)


def _moved(value: object, target: torch.device) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_moved(item, target) for item in value)
    return value.to(target) if isinstance(value, Tensor) else value


def _by_way_of_cpu(op: Operator) -> Kernel:
    """With copies, which autograd and tracers can follow."""

    def kernel(*args: object, **kwargs: object) -> Any:
        return _moved(op(*_moved(args, CPU), **kwargs), device())

    return uncast(kernel)


def _made_dense(op: Operator) -> Kernel:
    """A gradient must be on its weight's device, which has no sparse tensors."""
    return lambda *args: op(*_moved(args, CPU)).to_dense().to(device())


def kernels() -> dict[Operator, Kernel]:
    bag_backward = plain_kernel(aten._embedding_bag_backward.default)
    return {aten._embedding_bag_backward.default: lambda *args: bag_backward(*args).to_dense().to(device())}


def register(library: torch.library.Library) -> None:
    for key in (AUTOGRAD_KEY, BACKEND_KEY):
        library.impl(aten.embedding_sparse_backward.default, _made_dense(aten.embedding_sparse_backward.default), key)
    for op in _CHOOSING:
        for key in (AUTOGRAD_KEY, BACKEND_KEY):
            library.impl(op, _by_way_of_cpu(op), key)
