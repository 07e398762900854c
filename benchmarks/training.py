"""Times training steps, and transposed convolutions with gradients. Run `python -m benchmarks.training --help`."""

import argparse
import copy
import functools
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torchweld
from benchmarks import host, metrics, models, tensors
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
# A ReLU that rounding tips over changes a gradient by much more than it changes a result.
GRADIENT_BOUND = 0.02
DROPOUT_BOUND = 0.1  # on the loss, where each runner draws its own masks
# Of the runner that this process serves.
_step: Callable[[], float]
_check: Callable[[], None]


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
    global _step, _check
    torch.manual_seed(0)
    eager, loss_of, optimizer = WORKLOADS[workload](fused)
    model = RUNNERS[runner](eager.train())
    _check = functools.partial(check_step, model, eager, loss_of)

    def _step() -> float:
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    started = time.perf_counter()
    losses = [_step() for _ in range(WARM_STEPS)]
    return time.perf_counter() - started, losses[-1]


def take_turn() -> tuple[float, float]:
    """A step's seconds and its loss."""
    started = time.perf_counter()
    loss = _step()
    return time.perf_counter() - started, loss


def check_step(model: nn.Module, eager: nn.Module, loss_of: Callable) -> None:
    """One more step against eager's, on the weights that the timed steps left and that both models share."""

    def loss_and_gradient(each: nn.Module) -> list[torch.Tensor]:
        loss = loss_of(each)
        parts = torch.autograd.grad(loss, list(eager.parameters()), allow_unused=True, materialize_grads=True)
        return [loss, torch.cat([part.flatten() for part in parts])]

    if any(isinstance(module, nn.Dropout) and module.p for module in eager.modules()):
        losses = (tensors.to_arrays(loss_of(each)) for each in (model, eager))
        metrics.require_right("the loss under dropout", *losses, DROPOUT_BOUND)
        model.eval(), eager.eval()
    (loss, gradient), (expected_loss, expected) = (loss_and_gradient(each) for each in (model, eager))
    tensors.require_right("the loss", loss, expected_loss)
    metrics.require_right("the gradient", tensors.to_arrays(gradient), tensors.to_arrays(expected), GRADIENT_BOUND)


def failure(losses: list[float]) -> str | None:
    """Why this process's timed steps, which gave these losses, do not count."""
    if not all(map(math.isfinite, losses)):
        return "a timed step's loss is not finite"
    try:
        _check()
    except metrics.WrongAnswer as wrong:
        return str(wrong)
    return None


def race_steps(workload: str, runners: list[str], rounds: int, fused: bool) -> dict[str, float | None]:
    """Speeds over the first runner's. One that gave a wrong answer has none."""
    with ExitStack() as stack:
        workers = {runner: stack.enter_context(spawn()) for runner in runners}
        starts = {
            runner: worker.submit(prepare, workload, runner, fused).result() for runner, worker in workers.items()
        }
        times: dict[str, list[float]] = {runner: [] for runner in runners}
        losses: dict[str, list[float]] = {runner: [] for runner in runners}
        for turn in range(rounds * len(runners)):
            runner = runners[(turn + turn // len(runners)) % len(runners)]
            time.sleep(0.05)  # the last runner's threads are still spinning
            seconds, loss = workers[runner].submit(take_turn).result()
            times[runner].append(seconds)
            losses[runner].append(loss)
        peaks = {runner: worker.submit(host.peak_memory_bytes).result() for runner, worker in workers.items()}
        failures = {runner: worker.submit(failure, losses[runner]).result() for runner, worker in workers.items()}
    speeds: dict[str, float | None] = dict.fromkeys(runners)
    for runner in runners:
        if cause := failures[runner] or (failures[runners[0]] and f"its reference, {runners[0]}, failed"):
            print(f"| {workload} | {runner} | failed: {cause} | | | | |", flush=True)
            continue
        speeds[runner] = speed = metrics.speed_over(times[runners[0]], times[runner])
        cells = f"{statistics.median(times[runner]) * 1e3:.0f} | {speed:.2f} | {peaks[runner] >> 20}"
        print(f"| {workload} | {runner} | {cells} | {starts[runner][0]:.0f} | {starts[runner][1]:.5f} |", flush=True)
    return speeds


def _passes(layer: nn.Module, x: torch.Tensor, gradient: torch.Tensor) -> tuple[tensors.Recorded, tensors.Recorded]:
    def forward() -> object:
        with torch.no_grad():
            return layer.eval()(x)

    def both() -> object:
        return torch.autograd.grad(layer.train()(x), [x, *layer.parameters()], gradient)

    return tensors.Recorded(forward), tensors.Recorded(both)


def _speed(theirs: tensors.Recorded, ours: tensors.Recorded, rounds: int) -> float:
    def seconds(call: Callable) -> float:
        call()
        started = time.perf_counter()
        for _ in range(5):
            call()
        return time.perf_counter() - started

    speed = statistics.median(seconds(theirs) / seconds(ours) for _ in range(rounds))
    tensors.require_right("torchweld", ours.last, theirs.last)
    return speed


def race_upsampling(rounds: int) -> None:
    print("\n| Transposed convolution, speed over eager | forward | forward and backward |\n|---|---|---|")
    rows = []
    for name, (*settings, size) in UPSAMPLING.items():
        layer = (nn.ConvTranspose1d if len(size) == 1 else nn.ConvTranspose2d)(*settings)
        x = torch.randn(1, settings[0], *size, requires_grad=True)
        gradient = torch.randn_like(layer(x))
        pairs = zip(_passes(copy.deepcopy(layer), x, gradient), _passes(torchweld.optimize(layer), x, gradient))
        rows.append([_speed(*pair, rounds) for pair in pairs])
        print(f"| {name} | {rows[-1][0]:.2f} | {rows[-1][1]:.2f} |", flush=True)
    print("| Geometric mean | {:.2f} | {:.2f} |".format(*map(statistics.geometric_mean, zip(*rows))))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*WORKLOADS, "upsampling"], default=[*WORKLOADS, "upsampling"])
    parser.add_argument("--runners", nargs="+", choices=list(RUNNERS), default=list(RUNNERS))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--fused", action="store_true", help="every runner takes torch's fused optimizers")
    options = parser.parse_args()
    print(f"{host.cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    speeds = []
    if workloads := [part for part in options.parts if part in WORKLOADS]:
        print(f"| Model | Runner | ms a step | Speed | Peak MiB | First {WARM_STEPS} steps, s | Loss |\n{'|---' * 7}|")
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(TORCHWELD_CACHE=f"{cache}/torchweld", TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor")
            speeds = [race_steps(each, options.runners, options.rounds, options.fused) for each in workloads]
        for runner in options.runners[1:]:
            own = [each[runner] for each in speeds]
            mean = "-" if None in own else f"{statistics.geometric_mean(own):.2f}"
            print(f"| Geometric mean | {runner} | | {mean} | | | |")
    if "upsampling" in options.parts:
        race_upsampling(options.rounds)
    return int(any(None in each.values() for each in speeds))


if __name__ == "__main__":
    sys.exit(main())
