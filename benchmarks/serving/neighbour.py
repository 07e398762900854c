"""Speed while another process keeps one core busy."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import models, tensors, worker
from benchmarks.contestant import Contestant
from benchmarks.runners import Job
from benchmarks.serving.measure import Row, milliseconds

_MODELS = ("resnet50", "minilm")
_ROUNDS = 3
_TURN_SECONDS = 0.3
_SPIN = "import os; parent = os.getppid(); print(flush=True)\nwhile os.getppid() == parent: sum(range(100000))"


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE) as busy:
        try:
            busy.stdout.readline()
            yield
        finally:
            busy.kill()


def _times(model: str, cache: Path) -> dict[str, tuple[float, float]]:
    """Each runner's time alone, and beside the busy process."""
    runners = ["eager", "torchweld", *["openvino"] * bool(find_spec("openvino"))]
    eager, args, kwargs = models.load(model)
    inputs, expected = tensors.to_arrays((args, kwargs)), tensors.to_arrays(eager(*args, **kwargs))
    with ExitStack() as stack:
        jobs = (Job(runner, model, "fp32", torch.get_num_threads()) for runner in runners)
        contestants = [stack.enter_context(Contestant(job)) for job in jobs]
        for contestant in contestants:
            contestant.start(inputs, cache)
            contestant.ask(worker.expect, expected)
        alone, beside = [], []
        for _ in range(_ROUNDS):
            alone.append([each.ask(worker.take_turn, _TURN_SECONDS) for each in contestants])
            with _busy_process():
                beside.append([each.ask(worker.take_turn, _TURN_SECONDS) for each in contestants])
        if failures := [each.failure for each in contestants if each.failure]:
            raise RuntimeError(f"{model}: {'; '.join(failures)}")
    return dict(zip(runners, zip(*(map(statistics.median, zip(*rounds)) for rounds in (alone, beside)))))


def neighbour(cache: Path) -> Iterator[Row]:
    speeds = []
    for model in _MODELS:
        times = _times(model, cache)
        cells = {
            name: f"{milliseconds(busy)}, {busy / alone:.1f} times slower" for name, (alone, busy) in times.items()
        }
        peer = f"OpenVINO: {cells.get('openvino', 'not installed')}"
        yield Row(f"Beside a busy process, {model}", cells["eager"], cells["torchweld"], peer)
        if "openvino" in times:
            speeds.append([times["openvino"][1] / times[name][1] for name in ("eager", "torchweld")])
    if speeds:
        means = (f"{statistics.geometric_mean(each):.2f}" for each in zip(*speeds))
        yield Row("Speed over OpenVINO's beside it, geometric mean", *means)
