"""Draws torchweld's speed over the fastest peer, from the JSON files of one race in each precision."""

import argparse
import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.names import shown
from benchmarks.runners import PEERS

_PRECISIONS = ("fp32", "bf16", "int8")
# The page shows through, so each colour is one that stands out on both white and near-black.
_INK, _WIN, _LOSS = "#777d86", "#2f81d6", "#d9640f"
_STYLE = {"font.size": 10, "text.color": _INK, "ytick.color": _INK, "svg.hashsalt": "torchweld"}


def read_races(paths: list[Path]) -> list[dict]:
    """In the order of the panels. They must be comparable, since they share one caption."""
    races = [json.loads(path.read_text()) for path in paths]
    for path, race in zip(paths, races):
        if not (isinstance(race, dict) and race.get("leads")):
            raise ValueError(f"{path} holds no race between torchweld and a peer")
        for fact in ("cpu", "features", "threads", "batch"):
            if race[fact] != races[0][fact]:
                raise ValueError(f"{path} and {paths[0]} differ in {fact}")
        if set(race["leads"]) != set(races[0]["leads"]):
            raise ValueError(f"{path} and {paths[0]} differ in their models")
    if len({race["dtype"] for race in races}) < len(races):
        raise ValueError("two files have the same precision")
    return sorted(races, key=lambda race: _PRECISIONS.index(race["dtype"]))


def draw(races: list[dict]) -> Figure:
    models = list(races[0]["leads"])
    speeds = [1.0, *(lead["speed"] for race in races for lead in race["leads"].values() if lead["speed"])]
    figure = Figure(figsize=(10, 1.7 + 0.34 * len(models)), layout="constrained")
    panels = figure.subplots(1, len(races), sharex=True, sharey=True, squeeze=False)[0]
    for panel, race in zip(panels, races):
        _draw_panel(panel, race, models)
    # Room for the labels, which stand right of the bars.
    spread = max(max(speeds) / min(speeds), 1.2)
    panels[0].set_xlim(min(speeds) / spread**0.05, max(speeds) * spread)
    panels[0].set_yticks(range(len(models) + 1), [*map(shown, models), "Geometric mean"])
    panels[0].invert_yaxis()
    figure.suptitle("torchweld's speed over the fastest peer, which is named beside each bar", fontweight="bold")
    figure.supxlabel(_caption(races), fontsize=9)
    return figure


def _draw_panel(panel: Axes, race: dict, models: list[str]) -> None:
    rows = [(race["leads"][model]["speed"], race["leads"][model]["peer"]) for model in models]
    for row, (speed, peer) in enumerate([*rows, (race["mean_lead"], None)]):
        if speed:
            panel.barh(row, speed - 1, left=1, height=0.62, color=_WIN if speed >= 1 else _LOSS)
        label = f"{speed:.2f}  {shown(peer or '')}" if speed else "failed"
        style = {"va": "center", "fontsize": 9, "fontweight": "normal" if peer else "bold"}
        panel.annotate(label, (max(speed or 1, 1), row), (4, 0), textcoords="offset points", **style)
    # A log scale gives a loss and a win by the same factor the same length.
    panel.set_xscale("log")
    panel.minorticks_off()
    panel.set_xticks([1], ["1.0"], color=_INK)
    panel.axvline(1, color=_INK, linewidth=1)
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    panel.set_title(_title(race), loc="left", fontsize=11, color=_INK)


def _title(race: dict) -> str:
    is_widened = race["dtype"] == "bf16" and not any("bf16" in feature for feature in race["features"])
    return "bf16 (not native: peers run fp32)" if is_widened else race["dtype"]


def _caption(races: list[dict]) -> str:
    first = races[0]
    raced = {result["runner"] for race in races for result in race["results"]}
    lines = [
        f"{first['cpu']} ({', '.join(first['features'])}), {first['threads']} threads, batch {first['batch']}",
        f"Peers: {', '.join(shown(peer) for peer in PEERS if peer in raced)}. Bars left of 1.0 are losses. Log scale.",
    ]
    for race in races:
        for peer in PEERS:
            if failed := [shown(model) for model, lead in race["leads"].items() if peer in lead["failed_peers"]]:
                lines.append(f"{shown(peer)} failed in {race['dtype']} on {', '.join(failed)}.")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    root = Path(__file__).parents[1]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    defaults = [root / "build" / f"{precision}.json" for precision in _PRECISIONS]
    parser.add_argument("files", nargs="*", type=Path, default=defaults, help="(build/fp32.json, bf16.json, int8.json)")
    parser.add_argument("-o", "--output", type=Path, default=root / "docs/benchmark.svg", help="(docs/benchmark.svg)")
    args = parser.parse_args(argv)
    try:
        races = read_races(args.files)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with matplotlib.rc_context(_STYLE):
        draw(races).savefig(args.output, transparent=True, metadata={"Date": None})
    return 0


if __name__ == "__main__":
    sys.exit(main())
