"""Checks that a trace takes the branches of the user's code that eager took.

Fake tensors can be told from real tensors and sizes, as by `type(x)`, and no guard on sizes records that.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ... import _torch
from ..._capture.errors import NeedsPython
from .bytecode import Block
from .stepping import place_of, stepper, steps_by_instruction, traced_by


class Path:
    """The blocks that one run of the user's code went through."""

    def __init__(self) -> None:
        self.places: dict[Block, str] = {}
        self._codes: dict[int, types.CodeType] = {}

    def add(self, frame: types.FrameType, block: Block) -> None:
        if block not in self.places:
            self.places[block], self._codes[id(frame.f_code)] = place_of(frame), frame.f_code

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Raises NeedsPython if the code inside goes another way through the same functions."""
        _torch.dynamo()  # which a trace imports, and which is far slower while followed
        other, is_fine = Path(), steps_by_instruction()

        def take(frame: types.FrameType, block: Block) -> None:
            other.add(frame, block)
            if block.is_true_or_false and any(type(value) is torch.SymBool for value in frame.f_locals.values()):
                other.add(frame, Block())  # a symbolic flag is neither, whatever the sizes

        def on_call(frame: types.FrameType, event: str, arg: object) -> Any:
            return stepper(frame.f_code, take, is_fine) if id(frame.f_code) in self._codes else None

        with traced_by(on_call):
            yield
        for block, place in (*other.places.items(), *self.places.items()):
            if (block in self.places) != (block in other.places):
                raise NeedsPython(
                    f"forward can tell a traced tensor or size from a real one, as by its type, in {place}"
                )
