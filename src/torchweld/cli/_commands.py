"""`bench`, `explain` and `compile`. Each returns its findings as data for `--json`, and as something to print."""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

import torchweld
from torchweld._codegen.isa import select_isa
from torchweld._profile import terminal
from torchweld._progress import working
from torchweld._quant.files import write_text
from torchweld.cli import _measure, _terminal, _trial
from torchweld.cli._errors import InputError, WrongAnswerError, blame_file

Findings = tuple[dict[str, Any], RenderableType]
_ROUNDING = 1e-5  # by which eager may differ from itself


def bench(options: argparse.Namespace) -> Findings:
    trial = _trial.start(options)
    workload = trial.workload
    eager_times, fast_times, errors, drifts = [], [], [trial.error], []
    for _ in _terminal.rounds(options.rounds):
        seconds, answer = _measure.time_turn(trial.eager)
        eager_times.append(seconds)
        drifts.append(_measure.relative_error(answer, trial.expected))
        seconds, answer = _measure.time_turn(lambda: workload.run(trial.fast))
        fast_times.append(seconds)
        errors.append(_measure.relative_error(answer, trial.expected))
    _require_right(errors, drifts, trial.settings["dtype"])
    eager_seconds, fast_seconds = statistics.median(eager_times), statistics.median(fast_times)
    # Per-round ratios cancel the machine's drift, which a ratio of the medians would keep.
    speedup = statistics.median(eager / fast for eager, fast in zip(eager_times, fast_times))
    report = torchweld.explain(trial.fast)

    data = trial.settings | {
        "isa": report.isa,
        "rounds": options.rounds,
        "eager_seconds": eager_seconds,
        "torchweld_seconds": fast_seconds,
        "speedup": speedup,
        "error": _error_for_json(trial.error),
        "first_call_seconds": trial.first_call_seconds,
        "native_share": report.native_share,
        "fallbacks": len(report.fallbacks),
    }
    table = Table("", box=box.SIMPLE_HEAD)
    for header in ("ms a call", "speed", "relative L2 error"):
        table.add_column(header, justify="right")
    table.add_row("eager", f"{eager_seconds * 1e3:.3f}", "1.00x", "reference")
    table.add_row("torchweld", f"{fast_seconds * 1e3:.3f}", f"{speedup:.2f}x", _error_for_print(trial.error))
    summary = f"first call: {trial.first_call_seconds:.1f} s\n"
    summary += f"generated kernels ({report.isa}): {report.native_share:.0%} of the time"
    if report.fallbacks:
        summary += f"\nsteps left to ATen: {len(report.fallbacks)} (`torchweld explain` says why)"
    return data, Group(Text(trial.heading()), table, Text(summary))


def _require_right(errors: list[float | None], eager_drifts: list[float | None], precision: str) -> None:
    """A model that draws random numbers or keeps state has no one right answer, which eager's own drift shows."""
    if any(drift and drift > _ROUNDING for drift in eager_drifts):
        return
    worst, bound = max(error or 0.0 for error in errors), _measure.ERROR_BOUNDS[precision]
    if worst > bound:
        raise WrongAnswerError(
            f"the answer is wrong, so its speed does not count: the error against eager is {worst:.1e}, "
            f"and the bound in {precision} is {bound:g}"
        )


def _check_output(output: Path) -> None:
    """Before the long part."""
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"cannot write {output}: " + ("it is a folder" if output.is_dir() else "no such folder"))


def explain(options: argparse.Namespace) -> Findings:
    if options.html:
        _check_output(Path(options.html))
    trial = _trial.start(options)
    _measure.time_turn(lambda: trial.workload.run(trial.fast))  # the first call alone would show cold memory
    report = torchweld.explain(trial.fast)
    if options.html:
        with blame_file():
            write_text(options.html, report.to_html(f"{options.model} in {trial.settings['dtype']}"))
    data = trial.settings | {"error": _error_for_json(trial.error), "report": report.to_dict()}
    error = Text(f"relative L2 error against eager: {_error_for_print(trial.error)}")
    return data, Group(Text(trial.heading()), *[terminal.table(report.steps)] * options.full, report, error)


def compile_model(options: argparse.Namespace) -> Findings:
    output = Path(options.output)
    _check_output(output)
    if select_isa() is None:
        raise InputError(
            "compile needs Linux or Windows, with AVX2 or NEON: here models run in eager, so nothing is traced"
        )
    trial = _trial.start(options, is_kept=True)
    with working("Tracing the other usual calls"), torch.no_grad():
        for kwargs in trial.workload.other_calls:
            trial.fast(**kwargs)
    with working(f"Saving {output}"), blame_file():
        torchweld.save(trial.fast, output)
        loaded: Any = torchweld.load(output)
    calls, size = loaded.forward.summary().splitlines()[1:], output.stat().st_size
    data = trial.settings | {"error": _error_for_json(trial.error), "file": str(output), "bytes": size, "calls": calls}
    lines = [trial.heading(), f"relative L2 error against eager: {_error_for_print(trial.error)}"]
    lines += [f"wrote {output} ({size / 2**20:.1f} MiB), which takes:", *(f"  {call}" for call in calls)]
    return data, Text("\n".join(lines))


def _error_for_print(error: float | None) -> str:
    return "no tensor to compare" if error is None else f"{error:.1e}"


def _error_for_json(error: float | None) -> float | str | None:
    # JSON has no infinity.
    return "inf" if error == math.inf else error
