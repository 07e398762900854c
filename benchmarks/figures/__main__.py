"""Writes the tables of docs/performance.md and README.md from the JSON files in benchmarks/results."""

import argparse
import sys
from pathlib import Path

from benchmarks.figures import pages, results

_PAGES = ("docs/performance.md", "README.md")


def stale_pages(checkout: Path) -> dict[Path, str]:
    """The pages that differ from the results, each with the text that it should have."""
    rows = results.read(checkout / "benchmarks" / "results")
    texts = {checkout / name: (checkout / name).read_text() for name in _PAGES}
    if unshown := {row.table for row in rows} - pages.tables_in("".join(texts.values())):
        raise ValueError(f"no page has a place for these tables: {', '.join(sorted(unshown))}")
    wanted = {path: pages.filled(text, rows) for path, text in texts.items()}
    return {path: text for path, text in wanted.items() if text != texts[path]}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.figures", description=__doc__)
    parser.parse_args(argv)
    try:
        stale = stale_pages(Path(__file__).parents[2])
    except ValueError as error:
        parser.error(str(error))
    for path, text in stale.items():
        path.write_text(text)
        print(f"wrote {path}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
