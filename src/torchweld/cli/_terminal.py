"""Consoles and progress."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def console(*, stderr: bool = False) -> Console:
    # Paths and names may hold brackets and colons, which must stay as typed.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def working(message: str) -> Iterator[None]:
    """A spinner on stderr, or one line when that is not a terminal."""
    stderr = console(stderr=True)
    if not stderr.is_terminal:
        stderr.print(message, soft_wrap=True)
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=stderr, transient=True, refresh_per_second=4) as progress:
        progress.add_task(message)
        yield


def rounds(count: int) -> Iterator[int]:
    """Counts rounds with a bar that is drawn only between them: a drawing thread would disturb the timing."""
    stderr = console(stderr=True)
    if not stderr.is_terminal:
        stderr.print(f"Timing {count} rounds")
        yield from range(count)
        return
    with Progress(console=stderr, transient=True, auto_refresh=False) as progress:
        yield from progress.track(range(count), description="Timing")
