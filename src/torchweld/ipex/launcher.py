"""`ipexrun`: IPEX's flags, over the launcher in torch, which binds each instance to its cores."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.backends.xeon import run_cpu

from .. import _torch

_LATENCY_CORES = 4
_ALLOCATORS = {
    "auto": [],
    "default": ["--use-default-allocator"],
    "tcmalloc": ["--enable-tcmalloc"],
    "jemalloc": ["--enable-jemalloc"],
}


def _numbers(text: str) -> list[int]:
    """Such as 0-3,8."""
    ends = [part.split("-") for part in text.split(",") if part]
    return sorted({number for each in ends for number in range(int(each[0]), int(each[-1]) + 1)})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ipexrun", description="Runs instances of a script, each on its own cores.")

    def option(name: str, text: str, group: argparse.ArgumentParser | None = None, **settings: object) -> None:
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}"))
        (group or parser).add_argument(*spellings, help=text, **settings)  # type: ignore[arg-type]

    modes = parser.add_mutually_exclusive_group()
    option("ninstances", "how many instances to start", type=int, default=0)
    option("ncores-per-instance", "the cores, and so the threads, of each", type=int, default=0)
    option("cores-list", "the cores to use, such as 0-3,8", type=_numbers, default=[])
    option("nodes-list", "the NUMA nodes to use", type=_numbers, default=[])
    option("use-logical-cores", "use each core's other threads too", action="store_true")
    option("latency-mode", "an instance for every four cores", modes, action="store_true")  # type: ignore[arg-type]
    option("throughput-mode", "an instance for each NUMA node", modes, action="store_true")  # type: ignore[arg-type]
    option("memory-allocator", "the allocator to preload", choices=_ALLOCATORS, default="auto")
    option("omp-runtime", "intel preloads libiomp5", choices=("auto", "default", "intel"), default="auto")
    option("no-python", "the program is not Python", action="store_true")
    parser.add_argument("-m", "--module", action="store_true", help="the program is a module, as in python -m")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser


def _instances(options: argparse.Namespace, nodes: Sequence[Sequence[int]]) -> tuple[list[int], int]:
    """All their cores, and how many each gets. `nodes` has the cores of each NUMA node."""
    if min(options.ninstances, options.ncores_per_instance) < -1 or max(options.nodes_list, default=0) >= len(nodes):
        raise ValueError(f"counts must be positive, and the NUMA nodes are 0 to {len(nodes) - 1}")
    allowed, chosen = os.sched_getaffinity(0), [nodes[at] for at in options.nodes_list] or nodes
    if not allowed.issuperset(options.cores_list):
        raise ValueError(f"--cores-list names a core that this process may not use: it has {sorted(allowed)}")
    cores = options.cores_list or sorted(core for node in chosen for core in node if core in allowed) or sorted(allowed)
    count, size = max(options.ninstances, 0), max(options.ncores_per_instance, 0)
    if options.latency_mode:
        count, size = 0, min(_LATENCY_CORES, len(cores))
    if options.throughput_mode:
        count, size = max(sum(not set(node).isdisjoint(cores) for node in chosen), 1), 0
    size = size or len(cores) // (count or 1)
    count = count or len(cores) // size
    if not 0 < count * size <= len(cores):
        raise ValueError(f"{max(count, 1)} instances of {max(size, 1)} cores do not fit on {len(cores)} cores")
    return cores[: count * size], size


class _Started(NamedTuple):
    """In place of torch's own, which labels each line of output, closes the input and hides a failure."""

    processes: list[subprocess.Popen[bytes]]

    def start(
        self, entrypoint: str, args: Mapping[int, Sequence[str]], envs: Mapping[int, dict[str, str]], **_: object
    ) -> _Started:
        for rank, arguments in args.items():
            self.processes.append(subprocess.Popen([entrypoint, *arguments], env=os.environ | envs[rank]))
        return self

    def wait(self) -> int:
        """The first status that is not zero, as a shell gives it."""
        codes = [process.wait() for process in self.processes]
        return next((code if code > 0 else 128 - code for code in codes if code), 0)


def main(arguments: Sequence[str] | None = None) -> int:
    parser, given = _parser(), list(sys.argv[1:] if arguments is None else arguments)
    if given[:1] == ["xpu"]:
        parser.error("torchweld runs on CPUs. For an Intel GPU, use torchrun")
    if sys.platform != "linux":
        parser.error("torch's launcher needs Linux: start the script with python")
    options = parser.parse_args(given[given[:1] == ["cpu"] :])
    try:
        cores, size = _instances(options, _torch.cores_by_node(options.use_logical_cores))
    except ValueError as error:
        parser.error(str(error))
    python = [] if options.no_python else [sys.executable, "-u", *["-m"] * options.module]
    theirs = argparse.ArgumentParser()
    run_cpu.create_args(theirs)
    flags = ["--core-list", ",".join(map(str, cores)), "--ncores-per-instance", str(size), "--no-python"]
    flags += ["--ninstances", str(len(cores) // size)]
    flags += _ALLOCATORS[options.memory_allocator] + ["--disable-iomp"] * (options.omp_runtime != "intel")
    command = [*python, options.program, *options.arguments]
    settings = theirs.parse_args([*flags, command[0]])
    settings.program_args, started = command[1:], _Started([])
    run_cpu.start_processes = started.start  # type: ignore[assignment]
    try:
        run_cpu.main(settings)
        return started.wait()
    finally:
        for process in started.processes:
            process.terminate()


if __name__ == "__main__":
    sys.exit(main())
