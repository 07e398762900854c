"""Consoles, and the bar for rounds of timing."""

from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress

from torchweld._progress import is_shown


def console(*, stderr: bool = False) -> Console:
    # Paths and names may hold brackets and colons, which must stay as typed.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def rounds(count: int) -> Iterator[int]:
    """Counts rounds with a bar that is drawn only between them: a drawing thread would disturb the timing."""
    with Progress(console=console(stderr=True), transient=True, auto_refresh=False, disable=not is_shown()) as progress:
        yield from progress.track(range(count), description="Timing")
