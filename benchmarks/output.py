"""Progress, tables and JSON files."""

import json
import math
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import host, source


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_host(threads: int, dtype: str, batch: int = 1) -> None:
    print(f"{host.cpu_name()} ({' '.join(host.cpu_features())}), {threads} threads, batch {batch}, {dtype}")
    print(", ".join(f"{package} {version}" for package, version in host.versions().items()), flush=True)


def rounded(value: float) -> str:
    """To three significant digits, but with no more than three decimals and no exponent."""
    decimals = 3 - sum(abs(value) >= limit for limit in (1, 10, 100))
    return f"{value:,.{decimals}f}"


def new_table(*, left: list[str], right: list[str]) -> Table:
    table = Table(*left, box=box.SIMPLE_HEAD, pad_edge=False)
    for header in right:
        table.add_column(header, justify="right")
    return table


def print_table(table: Table) -> None:
    # A fixed width, because rich would cut figures short to fit a narrow terminal or a pipe.
    Console(markup=False, emoji=False, highlight=False, width=200).print(table)


def write_json(path: Path, results: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    facts = host.describe() | {"revision": source.current_revision()}
    path.write_text(json.dumps(_strict(facts | results), indent=2) + "\n")


def _strict(value: object) -> object:
    """JSON has no NaN or infinity, so they are written as strings."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
