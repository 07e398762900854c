"""The one error of saved models, and the checks that raise it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ..._quant.files import in_units
from .limits import Limit

_T = TypeVar("_T")


class ModelFileError(ValueError):
    """A model cannot be saved, or a file is cut, altered, newer or past a limit. The message says which."""


def shown(value: object) -> str:
    """A value from the file, short and with its control characters escaped."""
    brief = reprlib.Repr()
    brief.maxstring = 100
    return brief.repr(value)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ModelFileError(fault)


def typed(value: object, kind: type[_T], what: str) -> _T:
    if type(value) is not kind:
        raise ModelFileError(f"{what} is {shown(value)}, not of the type {kind.__name__}")
    return value


def name(value: Any, what: str) -> str:
    if not typed(value, str, what).isprintable():
        raise ModelFileError(f"{what} is {shown(value)}, which has control characters")
    return value


def entry(table: list[_T], index: object, what: str) -> _T:
    if type(index) is not int or not 0 <= index < len(table):
        raise ModelFileError(f"there is no {what} {shown(index)}")
    return table[index]


def within(amount: int, limit: Limit, what: str) -> None:
    if amount > limit.most:
        show = in_units if limit.is_bytes else _count
        raise ModelFileError(f"{what} is {show(amount)}, over the limit of {show(limit.most)}: {limit.remedy}")


def _count(number: int) -> str:
    return f"{number:,}" if number < 10**15 else "beyond all measure"


@contextmanager
def blaming(context: str) -> Iterator[None]:
    """Surrounds code that takes the file's word for its structure, so that whatever it raises names the file."""
    try:
        yield
    except ModelFileError as error:
        message = str(error)
        raise ModelFileError(message if message.startswith(context) else f"{context}: {message}") from error.__cause__
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ModelFileError(f"{context}: it is malformed ({type(error).__name__}: {shown(str(error))})") from error
