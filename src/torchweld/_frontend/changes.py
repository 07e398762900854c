"""The words with which the log says what has changed since an earlier capture."""

from __future__ import annotations

from collections.abc import Mapping

from .._capture.patches import ABSENT
from .._capture.trace import PLAIN_TYPES

FIRST_CALL = "the first call with these arguments, attributes and weights"
_LONGEST_TEXT = 40


def text_of(value: object) -> str:
    """Empty unless the value is plain, since another's `repr` may be slow or may raise."""
    if value is ABSENT:
        return "nothing"
    parts = value if isinstance(value, (list, tuple)) and type(value) in (list, tuple) else [value]
    is_short = len(parts) <= _LONGEST_TEXT and not any(type(part) is int and part.bit_length() > 128 for part in parts)
    return repr(value) if is_short and all(isinstance(part, PLAIN_TYPES) for part in parts) else ""


def has_changed(name: str, before: str, now: str) -> str:
    is_shown = before != now and all(0 < len(text) <= _LONGEST_TEXT for text in (before, now))
    return f"{name} has changed from {before} to {now}" if is_shown else f"{name} has changed"


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Between two tables of names, each with the text of its value."""
    absent = text_of(ABSENT)
    changed = [name for name in {**now, **before} if before.get(name) != now.get(name)]
    return [has_changed(name, before.get(name, absent), now.get(name, absent)) for name in changed]
