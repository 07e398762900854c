"""Slow work, which is shown on a terminal while it lasts, and timed for the report."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from typing import TextIO, TypeVar

from rich.console import Console
from rich.progress import track
from rich.spinner import Spinner
from rich.text import Text

from . import _system

_T = TypeVar("_T")
_DELAY, _TICK = 1.0, 0.1
_WIDEST = 79
KINDS = CAPTURING, PLANNING, COMPILING, PACKING = "capturing", "planning", "compiling", "packing"
# The line is drawn where the cursor is, which then goes back. So a reply that is half printed stays whole.
_SAVE, _RESTORE, _ERASE_REST = "\x1b7\x1b[?7l", "\x1b[?7h\x1b8", "\x1b[K"


def printable(text: str) -> str:
    """With escapes for control characters, which a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _is_wanted() -> bool:
    return _system.is_on("TORCHWELD_PROGRESS")


def is_shown() -> bool:
    return os.isatty(1) and os.isatty(2) and sys.stderr is sys.__stderr__ and _is_wanted()


class Spent(Counter[str]):
    """One model's seconds, by kind of work."""

    def __reduce__(self) -> tuple[type[Spent], tuple[()]]:
        return Spent, ()  # a copy does its own work


class _Thread(threading.local):
    work: working | None = None  # the innermost that is timed


class _Line:
    """All threads share it."""

    def __init__(self) -> None:
        self._works: list[working] = []
        self._lock = threading.RLock()
        self._has_painter = False
        self._streams: list[TextIO] = []  # while the line is drawn

    def restart(self) -> None:
        """A forked child has none of the other threads."""
        self._works, self._lock, self._has_painter = [], threading.RLock(), False

    def add(self, work: working) -> None:
        with self._lock:
            self._works.append(work)
            if not self._has_painter:
                self._has_painter = True
                # Unknown to `threading`, since it must not count as a thread that may draw random numbers.
                _thread.start_new_thread(self._paint, ())

    def remove(self, work: working) -> None:
        with self._lock:
            self._works = [each for each in self._works if each is not work]
            if not self._works:
                self._erase()

    def _erase(self) -> None:
        if self._streams:
            for stream in self._streams:
                vars(stream).pop("write", None)
            self._streams = []
            _write(_ERASE_REST)

    def _give_way(self, stream: TextIO, text: str) -> int:
        """A stream's `write` while the line is drawn, so that none of it stays behind the program's text."""
        with self._lock:
            self._erase()
            return stream.write(text)

    def _paint(self) -> None:
        console, spinner = Console(stderr=True), None
        can_draw = not (console.is_dumb_terminal or console.legacy_windows)
        while True:
            time.sleep(_TICK)
            with self._lock:
                self._has_painter = bool(self._works)
                if not self._works:
                    return
                if can_draw and (seconds := time.perf_counter() - self._works[0].began) >= _DELAY:
                    spinner = spinner or Spinner(
                        "dots" if console.encoding.startswith("utf") else "line", style="green"
                    )
                    self._draw(console, spinner, seconds)

    def _draw(self, console: Console, spinner: Spinner, seconds: float) -> None:
        texts = dict.fromkeys(printable(each.text) for each in self._works)
        line = Text.assemble(spinner.render(seconds), f" {seconds:.0f} s  ", (": ".join(texts), "dim"))  # type: ignore[arg-type]
        line.truncate(min(console.width - 1, _WIDEST), overflow="crop")
        with console.capture() as drawn:
            console.print(line, end="", soft_wrap=True)
        if not self._streams:
            self._streams = [each for each in (sys.__stdout__, sys.__stderr__) if each and "write" not in vars(each)]
            for stream in self._streams:
                vars(stream)["write"] = functools.partial(self._give_way, stream)
        _write(f"{_SAVE}{drawn.get()}{_ERASE_REST}{_RESTORE}")


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the terminal may have gone
        type(sys.stderr).write(sys.stderr, text)
        sys.stderr.flush()


_local, _line = _Thread(), _Line()
_system.at_fork(after_in_child=_line.restart)


class working:
    """Around work that may take seconds. Its time counts under `kind`, in `spent` or in that of the work around it."""

    def __init__(self, text: str, kind: str = "", spent: Spent | None = None) -> None:
        self.text, self._kind, self._spent = text, kind, spent
        self.began = self._inner = 0.0

    def __enter__(self) -> working:
        self.began, self._outer, self._is_shown = time.perf_counter(), _local.work, is_shown()
        if self._kind:
            _local.work = self
            self._spent = self._outer._spent if self._spent is None and self._outer else self._spent
        if self._is_shown:
            _line.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_shown:
            _line.remove(self)
        if self._kind:
            seconds, _local.work = time.perf_counter() - self.began, self._outer
            if self._spent is not None:
                self._spent[self._kind] += seconds - self._inner  # type: ignore[assignment]
            if self._outer:
                self._outer._inner += seconds


def counting(items: Iterable[_T], text: str) -> Iterator[_T]:
    """Shows how many are done."""
    if _is_wanted() and (console := Console(stderr=True)).is_jupyter:
        yield from track(items, text, console=console, transient=True)
        return
    total = ""
    with contextlib.suppress(TypeError):  # a DataLoader has a length only if its data set has
        total = f" of {len(items)}" if isinstance(items, Sized) else ""
    with working(text) as work:
        for number, item in enumerate(items, 1):
            work.text = f"{text} {number}{total}"
            yield item
