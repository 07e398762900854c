"""Reads each kind of result file into rows of named tables."""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from benchmarks import output
from benchmarks.names import shown
from benchmarks.runners import PEERS

MEAN = "Geometric mean"
LEAD_MODELS = ("resnet50", "vit", "bert", "minilm", "mobilenetv2", "hifigan")


class Row(NamedTuple):
    table: str
    cpu: str
    revision: str
    cells: dict[str, str]
    # Rows of one table and CPU that agree in these columns are joined, as are the precisions of one model.
    joined_on: tuple[str, ...] = ()


def _cpu(result: dict) -> str:
    return shown(result["core"])


def _recorded(result: dict) -> Iterator[Row]:
    for table, rows in result["tables"].items():
        for cells in rows:
            yield Row(table, result["cpu"], result["revision"], {key: str(value) for key, value in cells.items()})


def _costs(result: dict) -> Iterator[Row]:
    revision = result["revision"]
    for cost in result["results"]:
        values = {each["label"]: f"{output.rounded(each['value'])} {each['unit']}" for each in cost["figures"]}
        for label, value in (values or {"": "failed"}).items():
            cells = {"Threads": str(result["threads"]), "Cost": cost["title"], "Figure": label, f"At {revision}": value}
            yield Row("costs", _cpu(result), revision, cells, ("Threads", "Cost", "Figure"))


def _against_revision(result: dict) -> Iterator[Row]:
    for race in result["results"]:
        speed = "failed" if race["failure"] else f"{race['speed']:.3f}"
        if race["new_fallbacks"]:
            speed += f" (new fallbacks: {len(race['new_fallbacks'])})"
        labels = {"Threads": str(result["threads"]), "Over": result["baseline"], "Model": shown(race["model"])}
        yield Row("revision", _cpu(result), result["revision"], labels | {race["dtype"]: speed}, (*labels, "Revision"))


def _generation(result: dict) -> Iterator[Row]:
    for row in result["results"]:
        labels = {"Model": row["model"], "Precision": row["dtype"], "Figure": row["figure"]}
        keys = {"torchweld": "torchweld", "llama.cpp": "llama.cpp", "Ratio": "ratio"}
        figures = {title: "" if row[key] is None else output.rounded(row[key]) for title, key in keys.items()}
        yield Row("generation", _cpu(result), result["revision"], labels | figures)


def _whisper(result: dict) -> Iterator[Row]:
    return (Row("whisper", _cpu(result), result["revision"], cells) for cells in result["results"])


def _one_row(result: dict) -> Iterator[Row]:
    yield Row(result["benchmark"], _cpu(result), result["revision"], result["result"])


def _against_peers(result: dict) -> Iterator[Row]:
    if (set(result["leads"]), result["batch"], result["threads"]) != (set(LEAD_MODELS), 1, 2):
        raise ValueError("the table of leads is for the default models, at batch 1 on two threads")
    peers = [shown(peer) for peer in PEERS if any(each["runner"] == peer for each in result["results"])]
    is_widened = result["dtype"] == "bf16" and not any("bf16" in feature for feature in result["features"])
    cells = {
        "Peers": "All five" if len(peers) == len(PEERS) else ", ".join(peers),
        "Rounds": str(result["rounds"]),
        "Precision": "bf16, widened" if is_widened else result["dtype"],
    }
    speeds = {shown(model): result["leads"][model]["speed"] for model in LEAD_MODELS} | {MEAN: result["mean_lead"]}
    cells |= {column: "failed" if speed is None else f"{speed:.2f}" for column, speed in speeds.items()}
    yield Row("lead", _cpu(result), result["revision"], cells)
    for runner in dict.fromkeys(each["runner"] for each in result["results"]):
        yield from _of_runner(result, runner, cells["Precision"])


def _of_runner(race: dict, runner: str, precision: str) -> Iterator[Row]:
    own = [each for each in race["results"] if each["runner"] == runner]

    def row(table: str, labels: dict[str, str], cell: Callable[[dict], str]) -> Row:
        cells = {shown(each["model"]): "failed" if each["failure"] else cell(each) for each in own}
        return Row(table, _cpu(race), race["revision"], labels | cells)

    name = {"Runner": shown(runner)}
    both = {"Precision": precision} | name
    if race["reference"] == "openvino" and runner != "openvino":
        yield row("peers", both, lambda each: f"{each['speed']:.2f}")
    if runner == "torchweld":
        yield row("latency", {"Precision": precision}, lambda each: output.rounded(each["seconds"] * 1000))
    if runner == "torchweld" or (runner == "openvino" and "widened" not in precision):
        yield row("error", both, lambda each: f"{float(each['error']):.1e}")
    if precision == "fp32":
        yield row("first-call", name, lambda each: f"{each['first_call_seconds']:.1f}")
        yield row("peak-memory", name, lambda each: f"{each['peak_memory_bytes'] / 2**20:,.0f}")


_READERS = {
    "recorded": _recorded,
    "costs": _costs,
    "revision": _against_revision,
    "race": _against_peers,
    "generation": _generation,
    "whisper": _whisper,
    "fine-tuning": _one_row,
}


def read(folder: Path) -> list[Row]:
    """In the order of the files' names."""
    rows: list[Row] = []
    for path in sorted(folder.glob("*.json")):
        try:
            result = json.loads(path.read_text(), parse_float=Decimal)  # a float would show 1.40 as 1.4
            rows += _READERS[result["benchmark"]](result)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a result that the docs can show: {error!r}") from error
    return rows
