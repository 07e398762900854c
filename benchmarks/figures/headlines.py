"""The README's tables, which sum up those of the performance page."""

from collections.abc import Callable
from decimal import Decimal

from benchmarks.figures.results import LEAD_MODELS, MEAN, Row
from benchmarks.names import shown

Lines = list[dict[str, str]]


def _span(cells: list[str]) -> str:
    speeds = [Decimal(cell) for cell in cells if cell != "failed"]
    parts = [f"{min(speeds)} to {max(speeds)}"] if speeds else []
    return ", ".join(parts + ["some failed"] * ("failed" in cells))


def _ranges(rows: list[Row]) -> Lines:
    lines = []
    for precision in ("fp32", "bf16", "int8"):
        races = [row.cells for row in rows if row.table == "lead" and row.cells["Precision"].startswith(precision)]
        means = [race[MEAN] for race in races]
        singles = [race[shown(model)] for race in races for model in LEAD_MODELS]
        lines.append({"Precision": precision, "Mean of the six, by CPU": _span(means), "Single models": _span(singles)})
    return lines


def _jobs(rows: list[Row]) -> Lines:
    """All on the CPU of the chart's races, so that one name stands for them."""
    cpu = next(row.cpu for row in rows if row.table == "latency")
    encode = next(row for row in rows if (row.table, row.cpu) == ("search", cpu))
    cells = {
        table: [row.cells for row in rows if (row.table, row.cpu) == (table, cpu)] for table in ("lead", "generation")
    }
    images = [race for race in cells["lead"] if race["Precision"] in ("fp32", "int8")]
    chats = [each for each in cells["generation"] if (each["Model"], each["Figure"]) == ("360M", "Decoding, tokens/s")]
    jobs = [
        (
            "Classify an image, ResNet-50",
            "The fastest that raced",
            [(e[shown("resnet50")], e["Precision"]) for e in images],
        ),
        ("Embed 256 paragraphs, MiniLM", "OpenVINO", [(encode.cells["Speed over OpenVINO"], "fp32")]),
        ("Chat, decoding SmolLM2-360M", "llama.cpp", [(each["Ratio"], each["Precision"]) for each in chats]),
    ]
    title = f"Speed over the peer, on two cores of a {cpu}"
    return [
        {"Job": job, "Peer": peer, title: ", ".join(f"**{speed}** in {precision}" for speed, precision in speeds)}
        for job, peer, speeds in jobs
    ]


HEADLINES: dict[str, Callable[[list[Row]], Lines]] = {"lead-ranges": _ranges, "jobs": _jobs}
