"""A fuzzing case: a module and the calls made on it, as Python source that can be printed and run."""

import linecache
import re
from typing import NamedTuple

import torch

_IMPORTS = """import torch
import torch.nn.functional as F
from torch import nn

from tests.fuzz.case import tensor
"""
LAYOUTS = ("dense", "transposed", "channels_last", "reversed", "gaps", "steps", "offset", "expanded")


def tensor(shape, layout="dense"):
    """Random values in this layout. Torch's generator is the only source of them."""
    *leading, last = shape
    if layout == "transposed" and leading:
        return torch.randn(*leading[:-1], last, leading[-1]).mT
    if layout == "channels_last" and leading:
        return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    if layout == "reversed":
        return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "gaps":
        return torch.randn(*leading, last + 3)[..., :last]
    if layout == "steps":
        return torch.randn(*leading, 2 * last)[..., ::2]
    if layout == "offset":
        return torch.randn(shape[0] + 1, *shape[1:])[1:]
    if layout == "expanded":
        return torch.randn(1, *shape[1:]).expand(shape)
    return torch.randn(shape)


class Statement(NamedTuple):
    """A line of forward. `setup` is the line of the constructor that it needs, if any."""

    name: str
    code: str
    setup: str = ""

    def operands(self):
        return [name for name in re.findall(r"\b[xv]\d+\b", self.code) if name != self.name]


class Call(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    layouts: tuple[str, ...]

    def __str__(self):
        return f"call({', '.join(f'tensor({shape}, {layout!r})' for shape, layout in zip(*self))})"


class Case(NamedTuple):
    statements: tuple[Statement, ...]
    results: tuple[str, ...]
    events: tuple[Call | str, ...]  # a string is a line that changes the model
    training: bool
    gradients: str  # "none", "weights" or "all", which takes the inputs in too
    entry: str  # "optimize" or "compile"

    def source(self):
        inputs = len(next(event for event in self.events if isinstance(event, Call)).shapes)
        lines = [
            _IMPORTS,
            f"# entry={self.entry}, gradients={self.gradients}",
            "class Model(nn.Module):",
            "    def __init__(self):",
            "        super().__init__()",
            "        self.scale = 1.5",
            *(f"        {statement.setup}" for statement in self.statements if statement.setup),
            f"        self.train({self.training})",
            "",
            f"    def forward(self, {', '.join(f'x{number}' for number in range(inputs))}):",
            *(f"        {statement.code}" for statement in self.statements),
            f"        return [{', '.join(self.results)}]",
            "",
            "def story(model, call):",
            *(f"    {event}" for event in self.events),
        ]
        return "\n".join(lines) + "\n"

    def load(self):
        """The case's `Model` and `story`."""
        source, path = self.source(), "<fuzz case>"
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        names = {"__name__": __name__}
        exec(compile(source, path, "exec"), names)
        return names["Model"], names["story"]
