"""A report as text: a summary of one screen, and the table of all steps."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from .._progress import printable
from . import summary as groups
from .step import Step

TABLE_WIDTH = 240
_KINDS, _KINDS_BESIDE_FALLBACKS, _FALLBACKS = 10, 4, 3
_LONGEST_PATH, _LONGEST_REASON, _OTHER_COLUMNS = 38, 170, 39


def _text(text: str, style: str = "") -> Text:
    """A module's name is never markup."""
    return Text(printable(text), style)


def _tail(text: str, width: int) -> str:
    """A path's end says most."""
    return text if len(text) <= width else f"...{text[3 - width :]}"


def _head(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _grid(*headings: str, right: Sequence[str]) -> Table:
    columns = (Column(each, justify="right" if each in right else "left", overflow="fold") for each in headings)
    return Table(*columns, box=None, pad_edge=False)


def summary(verdict: str, steps: Sequence[Step], notes: Sequence[str], width: int) -> RenderableType:
    fallbacks = groups.by_reason(steps)
    parts: list[RenderableType] = [_text(line, "bold") for line in verdict.splitlines()]
    if steps:
        parts += [_kinds(steps, _KINDS_BESIDE_FALLBACKS if fallbacks else _KINDS, width), *_fallbacks(fallbacks)]
    parts += map(_text, notes)
    return Group(
        *parts,
        *[_text("For every step: .table() or .to_html(), or the options --full or --html.", "dim")] * bool(steps),
    )


def _kinds(steps: Sequence[Step], most: int, width: int) -> Table:
    table = _grid("time", "steps", "module", "operators", "runs as", "of peak", right=("time", "steps", "of peak"))
    kinds, room = groups.by_kind(steps), max(width - _OTHER_COLUMNS, 20)
    shown = kinds if len(kinds) <= most + 1 else kinds[:most]
    for kind in shown:
        names = _tail(printable(kind.modules), room // 2), _head(kind.operators, room // 2)
        engine = " ".join(filter(None, (kind.first.engine, kind.first.precision.partition(" ")[0])))
        peak = "" if kind.of_peak is None else f"{kind.of_peak:.0%}"
        table.add_row(*map(_text, (f"{kind.share:.1%}", str(len(kind.steps)), *names, engine, peak)))
    if rest := kinds[len(shown) :]:
        share, count = sum(kind.share for kind in rest), sum(len(kind.steps) for kind in rest)
        table.add_row(f"{share:.1%}", str(count), f"{len(rest)} other kinds")
    return table


def _fallbacks(fallbacks: Sequence[groups.Group]) -> Iterator[RenderableType]:
    if not fallbacks:
        return
    table = Table.grid(Column(justify="right", min_width=5), Column(overflow="fold"), padding=(0, 2))
    for each in fallbacks[:_FALLBACKS]:
        said = f"{each.operators} in {_tail(each.modules, _LONGEST_PATH)}: {each.first.reason}"
        table.add_row(f"{each.share:.1%}", _text(_head(printable(said), _LONGEST_REASON)))
        table.add_row("", _text(each.advice, "green"))
    if rest := fallbacks[_FALLBACKS:]:
        table.add_row(f"{sum(each.share for each in rest):.1%}", f"{len(rest)} more")
    yield from (_text("Fallbacks, and what to do:", "bold"), table)


def table(steps: Sequence[Step]) -> Table:
    headings = "module", "operators", "engine", "precision", "shape", "time", "rate / peak", "reason"
    rows = _grid(*headings[: None if any(step.reason for step in steps) else -1], right=("time", "rate / peak"))
    for step in steps:
        rows.add_row(*map(_text, step.cells()[: len(rows.columns)]))
    return rows


def as_text(printed: RenderableType, width: int) -> str:
    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False, legacy_windows=False).print(printed)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())
