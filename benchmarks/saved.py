"""A saved model from `load` to its first answer, and the memory that workers share: `python -m benchmarks.saved`."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

import torchweld
from benchmarks.metrics import WrongAnswer
from benchmarks.tensors import Recorded, require_right

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "int8": torch.int8}
_CALIBRATION_BATCHES = 4
_CALLS = 9
_COLUMNS = (
    *("precision", "file, MiB", "packed, MiB", "cold, s", "warm, s", "resident growth, MiB", "growth / packed"),
    *("shared by two workers, MiB", "own to the second, MiB", "a call, ms", "unsaved, ms"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="bert", help="a name from benchmarks/models.py (default: bert)")
    parser.add_argument("--dtype", nargs="+", choices=list(_DTYPES), default=list(_DTYPES))
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.worker:
        return _work(options.worker)
    print(f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}", flush=True)
    for precision in options.dtype:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(_measure(options.model, precision, Path(folder)))} |", flush=True)


def _measure(name: str, precision: str, folder: Path) -> list[str]:
    unsaved_seconds = _save(name, precision, folder)
    with _start(folder) as cold_worker:
        cold = _ask(cold_worker)
    # One after the other, so that neither takes the other's cores.
    with _start(folder) as first_worker:
        first = _ask(first_worker)
        with _start(folder) as second_worker:
            second, shared = _ask(second_worker), _ask(second_worker)["shared"]
    packed = sum(path.stat().st_size for path in (folder / "cache" / "weights").rglob("*.packed"))
    growth = max(first["resident"], second["resident"])
    return [
        precision,
        *(_mebibytes(size) for size in ((folder / "model.weld").stat().st_size, packed)),
        f"{cold['seconds']:.2f}",
        f"{max(first['seconds'], second['seconds']):.2f}",
        _mebibytes(growth),
        f"{growth / packed:.2f}",
        *(_mebibytes(size) for size in (shared, second["anonymous"])),
        *(f"{seconds * 1e3:.1f}" for seconds in (second["call_seconds"], unsaved_seconds)),
    ]


def _save(name: str, precision: str, folder: Path) -> float:
    """Writes the model, its inputs and its answer. Gives the seconds of a call."""
    from benchmarks import models  # late, since workers must do without transformers

    model, args, kwargs = models.load(name)
    batches = models.calibration(name)[:_CALIBRATION_BATCHES] if precision == "int8" else None
    fast = torchweld.optimize(model, dtype=_DTYPES[precision], calibration=batches)
    answer, expected = fast(*args, **kwargs)[0], model(*args, **kwargs)[0]
    require_right("the unsaved model", answer, expected, precision)
    torchweld.save(fast, folder / "model.weld")
    tensors = {"answer": answer, **{str(at): tensor for at, tensor in enumerate(args)}, **kwargs}
    safetensors.torch.save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "call")
    call = Recorded(lambda: fast(*args, **kwargs)[0])
    seconds = _seconds_of(call)
    require_right("the unsaved model's last timed call", call.last, expected, precision)
    return seconds


def _start(folder: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "benchmarks.saved", "--worker", folder]
    environment = os.environ | {"TORCHWELD_CACHE": str(folder / "cache")}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def _ask(worker: subprocess.Popen) -> dict:
    print(file=worker.stdin, flush=True)
    line = worker.stdout.readline()
    if not line:
        raise RuntimeError("a worker failed, and has printed why")
    return json.loads(line)


def _work(folder: Path) -> None:
    """Answers each line of its input. It lives until that is closed, so that another worker can share its pages."""
    kwargs = safetensors.torch.load_file(folder / "call")
    expected, args = kwargs.pop("answer"), [kwargs.pop(key) for key in sorted(kwargs) if key.isdecimal()]
    sys.stdin.readline()
    before, started = _memory(), time.perf_counter()
    model = torchweld.load(folder / "model.weld")
    answer = model(*args, **kwargs)[0]
    seconds, after = time.perf_counter() - started, _memory()
    assert "transformers" not in sys.modules
    call = Recorded(lambda: model(*args, **kwargs)[0])
    found = {key: after[key] - before[key] for key in after} | {"seconds": seconds, "call_seconds": _seconds_of(call)}
    if not (torch.equal(answer, expected) and torch.equal(call.last, expected)):
        raise WrongAnswer("the loaded model gave another answer than the model that was saved")
    print(json.dumps(found))
    sys.stdout.flush()
    for _ in sys.stdin:
        print(json.dumps({"shared": _shared_packed_bytes()}), flush=True)


def _memory() -> dict[str, int]:
    text = Path("/proc/self/smaps_rollup").read_text()
    return {"resident": _bytes_in(text, "Rss"), "anonymous": _bytes_in(text, "Anonymous")}


def _shared_packed_bytes() -> int:
    mappings = re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path("/proc/self/smaps").read_text())
    return sum(_bytes_in(text, "Shared_(?:Clean|Dirty)") for text in mappings if ".packed" in text.partition("\n")[0])


def _bytes_in(text: str, field: str) -> int:
    return sum(int(number) << 10 for number in re.findall(rf"^{field}: +(\d+) kB", text, re.MULTILINE))


def _seconds_of(call) -> float:
    times = []
    for _ in range(_CALLS):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:.0f}"


if __name__ == "__main__":
    main()
