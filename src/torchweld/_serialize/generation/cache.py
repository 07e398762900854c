"""The key-value cache of a loaded model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._frontend.decoding.room import Room
from .inputs import Source


class Cache:
    """What `generate` has worked out for some tokens. Pass it to the next turn, which then need not read them again."""

    def __init__(self, digest: bytes) -> None:
        self.digest = digest  # of the model's file
        self.clear()

    def clear(self) -> None:
        self.values: list[Any] = []  # tensors and ints, with None for each tensor that is in a room
        self._rooms: dict[tuple[int, ...], Room] = {}
        self.length = 0
        self.contents: tuple[Tensor, ...] = ()  # the tokens, their mask and the encoder's input

    def get_seq_length(self) -> int:
        return self.length

    def note_contents(self, tokens: Tensor, mask: Tensor, source: Source | None) -> None:
        self.contents = tuple(map(torch.clone, self._part_of(tokens, mask, source)))

    def _part_of(self, tokens: Tensor, mask: Tensor, source: Source | None) -> tuple[Tensor, ...]:
        return tokens[:, : self.length], mask[:, : self.length], *(source or ())

    def begins(self, tokens: Tensor, mask: Tensor, source: Source | None) -> bool:
        """Whether it holds the first of these tokens, and not all of them."""
        given = self._part_of(tokens, mask, source)
        are_same = len(given) == len(self.contents) and all(map(torch.equal, given, self.contents))
        return are_same and self.length < tokens.shape[1]

    def shapes(self) -> list[Sequence[int] | None]:
        shapes: list[Sequence[int] | None] = [
            (each,) if type(each) is int else getattr(each, "shape", None) for each in self.values
        ]
        for places, room in self._rooms.items():
            shape = room.shape
            for at in places:
                shapes[at] = shape
        return shapes

    def whole(self) -> list[Any]:
        values = list(self.values)
        for places, room in self._rooms.items():
            for at, tensor in zip(places, room.tensors()):
                values[at] = tensor
        return values

    def replace(self, values: Sequence[Any]) -> None:
        self.values, self._rooms = list(values), {}

    def rooms_for(self, groups: Sequence[tuple[int, ...]]) -> list[Room]:
        """Each group lists the places of tensors that grow together."""
        if list(self._rooms) != list(groups):
            values = self.whole()
            self._rooms = {places: Room([values[at] for at in places]) for places in groups}
            moved = {at for places in groups for at in places}
            self.values = [None if at in moved else each for at, each in enumerate(values)]
        return list(self._rooms.values())

    def take_rows(self, rows: Tensor) -> None:
        """For beam search. Keys, values and the encoder's result have a row for each beam, and settings do not."""
        self.replace([each[rows] if type(each) is not int and each.dim() > 2 else each for each in self.whole()])

    def __getstate__(self) -> dict[str, object]:
        """A room's tensors are views of one another, which a copy would not be."""
        return vars(self) | {"values": self.whole(), "_rooms": {}}
