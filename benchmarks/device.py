"""The dpcpp device against the CPU, in one process, taking turns: ResNet-50, and the cost of a tiny operator."""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

import torchweld
import torchweld.ipex as ipex
from benchmarks import models, options, output, tensors


def take_turns(runs: Mapping[str, Callable[[], object]], rounds: int, calls: int) -> dict[str, list[float]]:
    """Each round's seconds for one call. A turn starts with a call that is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            run()
            started = time.perf_counter()
            for _ in range(calls):
                run()
            seconds[name].append((time.perf_counter() - started) / calls)
    return seconds


def resnet(rounds: int) -> None:
    model, args, kwargs = models.load("resnet50")
    (image,) = (*args, *kwargs.values())
    on_device, device_image = copy.deepcopy(model).to(ipex.DEVICE), image.to(ipex.DEVICE)
    fast, scripted = torchweld.optimize(model), ipex.jit.script(on_device)
    runs = {
        "eager CPU": lambda: model(image).logits,
        "device": lambda: on_device(device_image).logits.cpu(),
        "torchweld.optimize": lambda: fast(image).logits,
        "device, scripted": lambda: scripted(device_image).logits.cpu(),
    }
    recorded = {name: tensors.Recorded(run) for name, run in runs.items()}
    seconds = take_turns(recorded, rounds, 3)
    references = ("eager CPU", "torchweld.optimize")
    table = output.new_table(left=["ResNet-50"], right=["ms", *(f"speed over {name}" for name in references), "error"])
    for name, times in seconds.items():
        ratios = (statistics.median(base / own for base, own in zip(seconds[each], times)) for each in references)
        error = tensors.require_right(name, recorded[name].last, recorded["eager CPU"].last)
        table.add_row(name, f"{statistics.median(times) * 1e3:.1f}", *(f"{r:.2f}" for r in ratios), f"{error:.1e}")
    output.print_table(table)


def tiny_operators(rounds: int) -> None:
    operators = {
        "a + b": torch.add,
        "relu(a)": lambda a, _: a.relu(),
        "a @ b": torch.matmul,
        "a.sum()": lambda a, _: a.sum(),
    }
    operators |= {"a * 2": lambda a, _: a * 2, "a.view(-1)": lambda a, _: a.view(-1)}
    rows = [(name, operator, False) for name, operator in (operators | {"a.mul_(b)": torch.Tensor.mul_}).items()]
    rows += [(f"{name}, recording gradients", operator, True) for name, operator in operators.items()]
    table = output.new_table(left=["4 x 4"], right=["CPU, µs", "device, µs", "more, µs"])
    for name, operator, records in rows:
        pairs = {
            place: [torch.ones(4, 4, device=place, requires_grad=records) for _ in range(2)]
            for place in ("cpu", ipex.DEVICE)
        }
        runs = {place: tensors.Recorded(functools.partial(operator, *pair)) for place, pair in pairs.items()}
        with torch.set_grad_enabled(records):
            cpu, device = take_turns(runs, rounds, 1000).values()
        tensors.require_right(f"{name} on the device", runs[ipex.DEVICE].last.cpu(), runs["cpu"].last)
        figures = (cpu, device, [there - here for here, there in zip(cpu, device)])
        table.add_row(name, *(f"{statistics.median(each) * 1e6:.1f}" for each in figures))
    output.print_table(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--rounds", type=options.positive, default=15)
    rounds = parser.parse_args().rounds
    output.print_host(torch.get_num_threads(), "fp32")
    with torch.no_grad():
        resnet(rounds)
        tiny_operators(rounds)


if __name__ == "__main__":
    main()
