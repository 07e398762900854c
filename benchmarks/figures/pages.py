"""Writes rows as Markdown, between the marks that a page leaves for each table."""

import re
from collections.abc import Iterable

from benchmarks.figures.headlines import HEADLINES
from benchmarks.figures.results import Row

_MARKED = re.compile(r"<!-- figures: (?P<table>[\w-]+) -->\n.*?<!-- end -->", re.DOTALL)
# A cell of these columns is left blank where it repeats the one above, as do all to its left.
_GROUPS = ("CPU", "Revision", "Threads", "Over", "Cost", "Peers", "Rounds", "Precision", "Model")


def tables_in(page: str) -> set[str]:
    return {match["table"] for match in _MARKED.finditer(page)}


def filled(page: str, rows: list[Row]) -> str:
    def fill(match: re.Match[str]) -> str:
        name = match["table"]
        own = [row for row in rows if row.table == name]
        text = _markdown(HEADLINES[name](rows)) if name in HEADLINES else _table(own)
        return f"<!-- figures: {name} -->\n{text}\n<!-- end -->"

    return _MARKED.sub(fill, page)


def _unique(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))


def _table(rows: list[Row]) -> str:
    """What all rows have in common stands under the table, and what they do not stands in a column."""
    if not rows:
        return "No result is recorded."
    lines = _joined(rows)
    common = {}
    for column in ("CPU", "Revision", "Threads", "Over"):
        if column in lines[0] and len({line.get(column) for line in lines}) == 1:
            common[column] = lines[0][column]
    lines = [{column: cell for column, cell in line.items() if column not in common} for line in lines]
    cpus, revisions = (", ".join(_unique(getattr(row, fact) for row in rows)) for fact in ("cpu", "revision"))
    facts = [f"Measured on: {cpus}.", f"Revision: {revisions}."]
    facts += [f"{column}: {common[column]}." for column in ("Over", "Threads") if column in common]
    return f"{_markdown(lines)}\n\n{' '.join(facts)}"


def _joined(rows: list[Row]) -> list[dict[str, str]]:
    lines: dict[object, dict[str, str]] = {}
    cpus = _unique(row.cpu for row in rows)
    for index, row in enumerate(sorted(rows, key=lambda row: cpus.index(row.cpu))):
        line = {"CPU": row.cpu, "Revision": row.revision} | row.cells
        if row.joined_on and "Revision" not in row.joined_on:
            del line["Revision"]  # each revision has its own column
        key = (row.cpu, *(line[column] for column in row.joined_on)) if row.joined_on else index
        lines.setdefault(key, {}).update(line)
    return list(lines.values())


def _markdown(lines: list[dict[str, str]]) -> str:
    fullest = max(lines, key=len)
    columns = _unique([*fullest, *(column for line in lines for column in line)])
    text = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    for above, line in zip([{}, *lines], lines):
        cells = [line.get(column, "") for column in columns]
        for index, column in enumerate(columns):
            if column not in _GROUPS or line.get(column) != above.get(column):
                break
            cells[index] = ""
        text.append("|" + "".join(f" {cell} |" if cell else " |" for cell in cells))
    return "\n".join(text)
