"""Times training steps, and transposed convolutions with gradients. Run `python -m benchmarks.training --help`."""

import argparse
import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torchweld
from benchmarks import host, models
from benchmarks.process import spawn

RUNNERS = {"eager": lambda model: model, "inductor": torch.compile, "torchweld": torchweld.optimize}
WARM_STEPS = 3
# In channels, out channels, taps, stride, padding, and the input's size.
UPSAMPLING = {
    "HiFi-GAN 1": (512, 256, 16, 8, 4, (32,)),
    "HiFi-GAN 2": (256, 128, 16, 8, 4, (256,)),
    "HiFi-GAN 3": (128, 64, 4, 2, 1, (2048,)),
    "HiFi-GAN 4": (64, 32, 4, 2, 1, (4096,)),
    "U-Net 1": (512, 256, 2, 2, 0, (16, 16)),
    "U-Net 2": (256, 128, 2, 2, 0, (32, 32)),
    "U-Net 3": (128, 64, 2, 2, 0, (64, 64)),
}
_step: Callable[[], float]  # of the runner that this process serves


def _minilm(fused: bool) -> tuple[nn.Module, Callable, torch.optim.Optimizer]:
    model, args, kwargs = models.load("minilm-128", 8)
    target = torch.randn(8, model.config.hidden_size)

    def loss_of(model: nn.Module) -> torch.Tensor:
        return F.mse_loss(model(*args, **kwargs).last_hidden_state.mean(1), target)

    return model, loss_of, torch.optim.AdamW(model.parameters(), 2e-5, fused=fused or None)


def _resnet18(fused: bool) -> tuple[nn.Module, Callable, torch.optim.Optimizer]:
    shape = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**shape))
    images, labels = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, fused=fused or None)
    return model, lambda model: F.cross_entropy(model(images).logits, labels), optimizer


WORKLOADS = {"minilm": _minilm, "resnet18": _resnet18}


def prepare(workload: str, runner: str, fused: bool) -> tuple[float, float]:
    """The seconds that the first steps take, and the last one's loss."""
    global _step
    torch.manual_seed(0)
    model, loss_of, optimizer = WORKLOADS[workload](fused)
    model = RUNNERS[runner](model.train())

    def _step() -> float:
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    started = time.perf_counter()
    losses = [_step() for _ in range(WARM_STEPS)]
    return time.perf_counter() - started, losses[-1]


def take_turn() -> float:
    started = time.perf_counter()
    _step()
    return time.perf_counter() - started


def race_steps(workload: str, runners: list[str], rounds: int, fused: bool) -> dict[str, float]:
    with ExitStack() as stack:
        workers = {runner: stack.enter_context(spawn()) for runner in runners}
        starts = {
            runner: worker.submit(prepare, workload, runner, fused).result() for runner, worker in workers.items()
        }
        times: dict[str, list[float]] = {runner: [] for runner in runners}
        for turn in range(rounds * len(runners)):
            runner = runners[(turn + turn // len(runners)) % len(runners)]
            time.sleep(0.05)  # the last runner's threads are still spinning
            times[runner].append(workers[runner].submit(take_turn).result())
        peaks = {runner: worker.submit(host.peak_memory_bytes).result() for runner, worker in workers.items()}
    speeds = {r: statistics.median(a / b for a, b in zip(times[runners[0]], times[r])) for r in runners}
    for runner, speed in speeds.items():
        cells = f"{statistics.median(times[runner]) * 1e3:.0f} | {speed:.2f} | {peaks[runner] >> 20}"
        print(f"| {workload} | {runner} | {cells} | {starts[runner][0]:.0f} | {starts[runner][1]:.5f} |", flush=True)
    return speeds


def _passes(layer: nn.Module, x: torch.Tensor) -> tuple[Callable, Callable]:
    def forward() -> None:
        with torch.no_grad():
            layer.eval()(x)

    def both() -> None:
        torch.autograd.grad(layer.train()(x), [x, *layer.parameters()], gradient)

    gradient = torch.randn_like(layer(x))
    return forward, both


def _speed(theirs: Callable, ours: Callable, rounds: int) -> float:
    def seconds(call: Callable) -> float:
        call()
        started = time.perf_counter()
        for _ in range(5):
            call()
        return time.perf_counter() - started

    return statistics.median(seconds(theirs) / seconds(ours) for _ in range(rounds))


def race_upsampling(rounds: int) -> None:
    print("\n| Transposed convolution, speed over eager | forward | forward and backward |\n|---|---|---|")
    rows = []
    for name, (*settings, size) in UPSAMPLING.items():
        layer = (nn.ConvTranspose1d if len(size) == 1 else nn.ConvTranspose2d)(*settings)
        x = torch.randn(1, settings[0], *size, requires_grad=True)
        pairs = zip(_passes(copy.deepcopy(layer), x), _passes(torchweld.optimize(layer), x))
        rows.append([_speed(*pair, rounds) for pair in pairs])
        print(f"| {name} | {rows[-1][0]:.2f} | {rows[-1][1]:.2f} |", flush=True)
    print("| Geometric mean | {:.2f} | {:.2f} |".format(*map(statistics.geometric_mean, zip(*rows))))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*WORKLOADS, "upsampling"], default=[*WORKLOADS, "upsampling"])
    parser.add_argument("--runners", nargs="+", choices=list(RUNNERS), default=list(RUNNERS))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--fused", action="store_true", help="every runner takes torch's fused optimizers")
    options = parser.parse_args()
    print(f"{host.cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    if workloads := [part for part in options.parts if part in WORKLOADS]:
        print(f"| Model | Runner | ms a step | Speed | Peak MiB | First {WARM_STEPS} steps, s | Loss |\n{'|---' * 7}|")
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(TORCHWELD_CACHE=f"{cache}/torchweld", TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor")
            speeds = [race_steps(each, options.runners, options.rounds, options.fused) for each in workloads]
        for runner in options.runners[1:]:
            print(f"| Geometric mean | {runner} | | {statistics.geometric_mean(s[runner] for s in speeds):.2f} | | | |")
    if "upsampling" in options.parts:
        race_upsampling(options.rounds)


if __name__ == "__main__":
    main()
