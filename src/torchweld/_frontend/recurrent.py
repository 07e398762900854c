"""The forward of torch's recurrent layers."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch


def prepare_copy(layer: nn.RNNBase) -> None:
    """For tracing. The layer keeps weak references to its weights, and reads a packed batch's size from a tensor."""
    _torch.list_flat_weights(layer)
    check = layer.check_forward_args

    def check_unless_packed(input: Any, hidden: Any, batch_sizes: Any) -> None:
        return check(input, hidden, None) if batch_sizes is None else None  # the kernel checks those

    vars(layer)["check_forward_args"] = check_unless_packed


def with_first_state(layer: nn.RNNBase, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, ...]:
    """A packed batch gets its zeros here, since their shape is a value in a tensor, which a trace cannot read."""
    has_no_state = (len(args) == 1 or (len(args) == 2 and args[1] is None)) and not kwargs
    is_stock = type(layer).forward in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)
    if not (is_stock and has_no_state and type(args[0]) is PackedSequence):
        return args
    data, count = args[0].data, layer.num_layers * (1 + layer.bidirectional)
    widths = layer.proj_size or layer.hidden_size, layer.hidden_size
    hidden, cell = (data.new_zeros(count, int(args[0].batch_sizes[0]), width) for width in widths)
    return args[0], (hidden, cell) if isinstance(layer, nn.LSTM) else hidden
