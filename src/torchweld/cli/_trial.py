"""What the commands start with: load the model, run it in eager, then compile it."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import torchweld
from torchweld._integrations.generation import generates
from torchweld._progress import working
from torchweld._serialize.format.document import PRECISIONS
from torchweld.cli import _measure, _sources
from torchweld.cli._errors import InputError, blame_file, blame_input
from torchweld.cli._workload import Workload

_CALIBRATION_NOTE = "the example input itself, so expect a larger error on other data"
_NO_DATA_NOTE = "none, so convolutions stay in fp32. To calibrate on your own input, give a file.py:function"


@dataclass(frozen=True)
class Trial:
    workload: Workload
    fast: torch.nn.Module
    eager: Callable[[], Any]
    expected: list[torch.Tensor]  # eager's first answer
    first_call_seconds: float
    error: float | None
    # What was run, ready for JSON.
    settings: dict[str, Any]

    def heading(self) -> str:
        inputs = ", ".join(f"{name} {value}" for name, value in self.settings["inputs"].items())
        lines = ["{model} ({architecture}), {dtype}, threads: {threads}".format(**self.settings), f"inputs: {inputs}"]
        if self.settings["saved"]:
            lines.append("eager: the saved graph in ATen")
        if self.settings["calibration"]:
            lines.append(f"calibration: {self.settings['calibration']}")
        return "\n".join(lines)


def start(options: argparse.Namespace, *, is_kept: bool = False) -> Trial:
    """A model that `is_kept` will meet real data."""
    if options.threads:
        torch.set_num_threads(options.threads)
    with working(f"Loading {options.model}"), blame_file():
        is_saved = _sources.is_saved(options.model)
        workload = _sources.load(options.model, options.batch, options.length)
    model: Any = workload.model
    precision = model.forward.document.precision if is_saved else options.dtype or "fp32"
    if options.dtype not in (None, precision):
        raise InputError(f"{options.model} was saved in {precision}: compile the original with --dtype {options.dtype}")
    with working("Running in eager"), blame_input("the model fails on its inputs in eager"):
        eager = model.forward.in_aten(workload.args, workload.kwargs) if is_saved else lambda: workload.run(model)
        expected = _measure.snapshot(eager())

    # A language model's groups need no calibration, and one on random tokens would do harm.
    wants_data, calibration, note = precision == "int8" and not is_saved and not generates(model), None, None
    if wants_data and is_kept and workload.is_made_up:
        note = _NO_DATA_NOTE
    elif wants_data:
        calibration, note = [workload.as_batch()], _CALIBRATION_NOTE
    with working("Compiling"):
        began = time.perf_counter()
        fast = model if is_saved else torchweld.optimize(model, dtype=PRECISIONS[precision], calibration=calibration)
        output = workload.run(fast)
        first_call_seconds = time.perf_counter() - began

    settings = {
        "model": options.model,
        "architecture": model.forward.document.name if is_saved else type(model).__name__,
        "saved": is_saved,
        "inputs": workload.describe_inputs(),
        "dtype": precision,
        "threads": torch.get_num_threads(),
        "calibration": note,
    }
    error = _measure.relative_error(_measure.snapshot(output), expected)
    return Trial(workload, fast, eager, expected, first_call_seconds, error, settings)
