"""The table of a race."""

import itertools

from benchmarks import metrics, output
from benchmarks.lead import Lead, leads, mean_lead
from benchmarks.race import Result, geometric_means

_LEAD = "over the fastest peer"
_LEGEND = """\
speed       {reference}'s time over this runner's, as the median of {rounds} per-round ratios; higher is faster
            (over the fastest peer: that peer's time over torchweld's)
first call  from the loaded model to the first answer with empty caches: conversion, calibration and compilation
            (* the conversion was timed in an earlier run, whose file was reused)
memory      the peak resident size of the runner's process. ONNX Runtime and OpenVINO convert in another process,
            which is not counted; the others hold torch and the original model, and compile in the counted process
error       relative L2 against eager in fp32, of the worst output. A runner fails above {bounds}"""


def print_report(results: list[Result], reference: str, rounds: int) -> None:
    lead_by_model, has_scaling = leads(results), any(result.scaling for result in results)
    table = output.new_table(
        left=["model", "runner", "ran in"],
        right=[
            "ms",
            "speed",
            *["over 1 thread"] * has_scaling,
            "first call, s",
            "memory, MiB",
            "error",
            "fallbacks",
            "native",
        ],
    )
    for model, rows in itertools.groupby(results, lambda result: result.model):
        for result in rows:
            table.add_row(result.model, result.runner, *_cells(result))
        if model in lead_by_model:
            table.add_row(model, _LEAD, *_lead_cells(lead_by_model[model]))
        table.add_section()
    for runner, mean in geometric_means(results).items():
        table.add_row("geometric mean", runner, "", "", _ratio(mean))
    if lead_by_model:
        table.add_row("geometric mean", _LEAD, "", "", _ratio(mean_lead(lead_by_model)))
    output.print_table(table)
    bounds = ", ".join(f"{metrics.ERROR_BOUNDS[name]:g} in {name}" for name in ("fp32", "bf16", "int8"))
    print(_LEGEND.format(reference=reference, rounds=rounds, bounds=bounds))
    for result in results:
        if result.failure:
            print(f"{result.runner} failed on {result.model}: {result.failure}")


def _cells(result: Result) -> list[str]:
    if result.failure:
        return ["failed"]
    details = result.details
    cells = [
        details["precision"] + (f" ({details['isa']})" if "isa" in details else ""),
        f"{result.seconds * 1e3:.2f}",
        _ratio(result.speed),
        *([_ratio(result.scaling)] if result.scaling else []),
        f"{'*' if result.conversion_reused else ''}{result.first_call_seconds:.1f}",
        f"{result.peak_memory_bytes / 2**20:.0f}",
        f"{result.error:.1e}",
    ]
    if "fallbacks" in details:
        cells += [str(details["fallbacks"]), f"{details['native_share']:.0%}"]
    return cells


def _lead_cells(lead: Lead) -> list[str]:
    absent = f" (without {', '.join(lead.failed_peers)})" if lead.failed_peers else ""
    return [f"{lead.peer or ''}{absent}", "", _ratio(lead.speed)]


def _ratio(speed: float | None) -> str:
    return "-" if speed is None else f"{speed:.2f}"
