"""Converts a model for a peer in a process of its own, and keeps the result with the time that it took."""

import hashlib
import importlib
import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import host, process

_HERE = Path(__file__).parent
_MODEL_SOURCES = ("data.py", "inputs.py", "models.py", "tensors.py", "unet.py", "weights.py", "converters/source.py")


@dataclass(frozen=True)
class Conversion:
    folder: Path
    seconds: float
    # True when the time was measured in an earlier run.
    reused: bool


def convert(runner: str, model: str, dtype: str, cache: Path, batch: int = 1) -> Conversion:
    # bf16 is a setting of the runtime, so it shares the fp32 file.
    quantize = dtype == "int8"
    workload = model if batch == 1 else f"{model}-batch{batch}"
    folder = cache / f"{workload}-{runner}-{'int8' if quantize else 'fp32'}"
    record_path = folder / "conversion.json"
    fingerprint = _fingerprint(runner)
    if record_path.exists() and (record := json.loads(record_path.read_text()))["fingerprint"] == fingerprint:
        return Conversion(folder, record["seconds"], reused=True)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with process.spawn(log=folder / "conversion.log") as converter:
        seconds = converter.submit(_timed_conversion, runner, model, quantize, batch, folder).result()
    # Written last, so that an interrupted conversion is never reused.
    record_path.write_text(json.dumps({"fingerprint": fingerprint, "seconds": seconds}))
    return Conversion(folder, seconds, reused=False)


def _fingerprint(runner: str) -> str:
    facts = host.describe()
    for irrelevant in ("torchweld", "llvmlite", "zentorch"):
        facts["versions"].pop(irrelevant, None)
    sources = [(_HERE / name).read_text() for name in (*_MODEL_SOURCES, f"converters/{runner}.py")]
    return hashlib.sha256(json.dumps([facts, sources]).encode()).hexdigest()


def _timed_conversion(runner: str, model: str, quantize: bool, batch: int, folder: Path) -> float:
    converter = importlib.import_module(f"benchmarks.converters.{runner}")
    source = importlib.import_module("benchmarks.converters.source").load(model, quantize, batch)
    start = time.perf_counter()
    converter.convert(source, folder)
    return time.perf_counter() - start
