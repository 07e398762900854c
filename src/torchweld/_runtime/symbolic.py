"""Numbers that record what a planner does with them, so that one plan can serve other sizes.

A `Symbolic` acts as its example value. Arithmetic on it adds a line to a recording. A comparison adds a condition, and
so does any use that needs a plain number. The recording is then a short function: for other sizes it gives every
value again, or None if the planner would have taken another branch.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch.fx.node import map_aggregate

Values: TypeAlias = Sequence[Any]  # of all that was recorded, by `Symbolic.index`

_OPERATORS = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow},
    **{"//": operator.floordiv, "%": operator.mod, "|": operator.or_, "&": operator.and_, "<<": operator.lshift},
    **{">>": operator.rshift, "==": operator.eq, "<": operator.lt, "<=": operator.le},
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}  # as the right operand


class Recording:
    def __init__(self) -> None:
        self._inputs: list[Symbolic] = []
        self._lines: list[str] = []
        self._known: dict[str, Any] = {}
        self._names: dict[tuple[type, object], str] = {}  # of the objects that lines refer to
        self._count = 0

    def input(self, example: int) -> Symbolic:
        self._inputs.append(self._new(example))
        return self._inputs[-1]

    def _new(self, example: object) -> Symbolic:
        self._count += 1
        return Symbolic(self, self._count - 1, example)

    def text_of(self, operand: object) -> str:
        if type(operand) is Symbolic:
            assert operand.recording is self
            return f"v{operand.index}"
        if type(operand) is int:
            return f"({operand})"
        return self._names.setdefault((type(operand), operand), f"c{len(self._names)}")

    def compute(self, text: str, example: object) -> Any:
        if text not in self._known:
            self._known[text] = new = self._new(example)
            self._lines.append(f"v{new.index} = {text}")
        return self._known[text]

    def require(self, text: str, holds: bool) -> bool:
        if text not in self._known:
            self._known[text] = holds
            self._lines.append(f"if {'not ' if holds else ''}{text}: return None")
        return holds

    def source(self) -> str:
        parameters = ", ".join(map(self.text_of, self._inputs))
        results = "".join(f"v{index}, " for index in range(self._count))
        return "\n    ".join([f"def replay({parameters}):", *self._lines, f"return ({results})"])

    def compiled(self) -> Callable[..., Values | None]:
        """A function of the inputs."""
        scope: dict[str, Any] = {name: value for (_, value), name in self._names.items()}
        exec(compile(self.source(), "<sizes>", "exec"), scope)
        return scope["replay"]


def example_of(number: object) -> Any:
    return number.example if type(number) is Symbolic else number


def _arithmetic(sign: str, is_reflected: bool = False) -> Callable[[Symbolic, object], bool]:
    def method(self: Symbolic, other: object) -> Any:
        if type(other) not in (Symbolic, int, float, bool):
            return NotImplemented
        if type(other) is int and type(self.example) is int:
            if other == _NEUTRAL.get(sign) and (sign in "+*" or not is_reflected):
                return self
            if other == 0 and sign == "*":
                return 0
        a, b = (other, self) if is_reflected and sign not in "+*" else (self, other)
        text_of = self.recording.text_of
        return self.recording.compute(
            f"{text_of(a)} {sign} {text_of(b)}", _OPERATORS[sign](example_of(a), example_of(b))
        )

    return method


def _comparison(sign: str, is_reflected: bool = False) -> Callable[[Symbolic, object], bool]:
    def method(self: Symbolic, other: object) -> bool:
        if type(other) not in (Symbolic, int, float, bool):
            return NotImplemented
        a, b = (other, self) if is_reflected else (self, other)
        holds, text_of = _OPERATORS[sign](example_of(a), example_of(b)), self.recording.text_of
        return holds if a is b else self.recording.require(f"{text_of(a)} {sign} {text_of(b)}", holds)

    return method


class Symbolic:
    """It hashes by identity, so it never finds a plain number in a set or a dict. Make it an `int` first."""

    __slots__ = ("example", "index", "recording")

    def __init__(self, recording: Recording, index: int, example: object) -> None:
        self.recording, self.index, self.example = recording, index, example

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", True)
    __truediv__, __rtruediv__ = _arithmetic("/"), _arithmetic("/", True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", True)
    __pow__, __rpow__ = _arithmetic("**"), _arithmetic("**", True)
    __lshift__, __rlshift__ = _arithmetic("<<"), _arithmetic("<<", True)
    __or__, __and__, __rshift__ = _arithmetic("|"), _arithmetic("&"), _arithmetic(">>")
    __eq__, __lt__, __le__ = _comparison("=="), _comparison("<"), _comparison("<=")  # type: ignore[assignment]
    __gt__, __ge__ = _comparison("<", True), _comparison("<=", True)
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return 0 - self  # type: ignore[operator]

    def __abs__(self) -> Symbolic:
        return sym_call(abs, self)

    def __floor__(self) -> Symbolic:
        return sym_call(math.floor, self)

    def __ceil__(self) -> Symbolic:
        return sym_call(math.ceil, self)

    def __divmod__(self, other: object) -> tuple[Any, Any]:
        return self // other, self % other  # type: ignore[operator]

    def bit_length(self) -> Symbolic:
        return sym_call(int.bit_length, self)

    def __bool__(self) -> bool:
        return self != 0

    def pinned(self) -> Any:
        """The plain number, on the condition that it stays."""
        self.recording.require(f"v{self.index} == {self.recording.text_of(self.example)}", True)
        return self.example

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __repr__(self) -> str:
        return repr(self.pinned())


_UNRESOLVED = Symbolic, tuple, list, dict, slice


def sym_call(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a pure function, which is called again for other sizes. So its branches add no conditions."""
    symbolic = next((each for each in arguments if type(each) is Symbolic), None)
    if symbolic is None:
        return function(*arguments)
    recording = symbolic.recording
    text = f"{recording.text_of(function)}({', '.join(map(recording.text_of, arguments))})"
    return recording.compute(text, function(*map(example_of, arguments)))


def sym_min(*numbers: object) -> Any:
    return _extreme(min, numbers)


def sym_max(*numbers: object) -> Any:
    return _extreme(max, numbers)


def _extreme(pick: Callable[..., Any], numbers: Sequence[object]) -> Any:
    if Symbolic not in map(type, numbers):
        return pick(numbers)
    distinct = dict.fromkeys(numbers)
    plain = [each for each in distinct if type(each) is not Symbolic]
    symbolic = sorted((each for each in distinct if type(each) is Symbolic), key=operator.attrgetter("index"))
    operands = [*symbolic, pick(plain)] if plain else symbolic
    return sym_call(pick, *operands) if len(operands) > 1 else operands[0]


def examples_of(tree: Any) -> Any:
    """The tree as it is for the sizes in hand. No condition is added, so only a free choice may rest on it."""
    return map_aggregate(tree, example_of)


def resolved(tree: Any, values: Values) -> Any:
    """The tree with these values for its symbolic numbers."""
    kind = type(tree)
    if kind is Symbolic:
        return values[tree.index]
    if kind is list or isinstance(tree, tuple):  # the usual trees, for which fx's walk is too slow
        items = [resolved(item, values) if isinstance(item, _UNRESOLVED) else item for item in tree]
        return items if kind is list else tuple.__new__(kind, items) if hasattr(tree, "_fields") else kind(items)
    return map_aggregate(tree, lambda leaf: resolved(leaf, values)) if isinstance(tree, (list, dict, slice)) else tree
