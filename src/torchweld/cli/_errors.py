"""Faults that are shown as one line. Any other exception is a bug in torchweld and keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A fault in what the user gave."""


class WrongAnswerError(Exception):
    """The answer is too far from eager's for its speed to count."""


@contextmanager
def blame_input(context: str) -> Iterator[None]:
    """Surrounds the user's own code, or code that reads their files."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        first_paragraph = str(error).strip().partition("\n\n")[0]
        raise InputError(f"{context}: {type(error).__name__}: {first_paragraph}") from error


@contextmanager
def blame_file() -> Iterator[None]:
    """Surrounds torchweld's own reading or writing of a file that the user named."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from error
