"""What both commands start with: load the model, run it in eager, then compile it."""

import argparse
import time
from dataclasses import dataclass
from typing import Any

import torch

import torchweld
from torchweld.cli import _measure, _sources, _terminal
from torchweld.cli._errors import blame_input
from torchweld.cli._workload import Workload

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "int8": torch.int8}
_CALIBRATION_NOTE = "the example input itself, so expect a larger error on other data"


@dataclass(frozen=True)
class Trial:
    workload: Workload
    fast: torch.nn.Module
    first_call_seconds: float
    error: float | None
    # What was run, ready for JSON.
    settings: dict[str, Any]

    def heading(self) -> str:
        inputs = ", ".join(f"{name} {value}" for name, value in self.settings["inputs"].items())
        lines = ["{model} ({architecture}), {dtype}, threads: {threads}".format(**self.settings), f"inputs: {inputs}"]
        if self.settings["calibration"]:
            lines.append(f"calibration: {self.settings['calibration']}")
        return "\n".join(lines)


def start(options: argparse.Namespace) -> Trial:
    if options.threads:
        torch.set_num_threads(options.threads)
    with _terminal.working(f"Loading {options.model}"):
        workload = _sources.load(options.model, options.batch, options.length)
    with _terminal.working("Running in eager"), blame_input("the model fails on its inputs in eager"):
        expected = _measure.snapshot(workload.run(workload.model))

    calibration = [workload.as_batch()] if options.dtype == "int8" else None
    with _terminal.working("Compiling"):
        began = time.perf_counter()
        fast = torchweld.optimize(workload.model, dtype=DTYPES[options.dtype], calibration=calibration)
        output = workload.run(fast)
        first_call_seconds = time.perf_counter() - began

    settings = {
        "model": options.model,
        "architecture": type(workload.model).__name__,
        "inputs": workload.describe_inputs(),
        "dtype": options.dtype,
        "threads": torch.get_num_threads(),
        "calibration": _CALIBRATION_NOTE if calibration else None,
    }
    error = _measure.relative_error(_measure.snapshot(output), expected)
    return Trial(workload, fast, first_call_seconds, error, settings)
