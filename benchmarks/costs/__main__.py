"""Measures what a program pays torchweld beside its kernels' time. Each figure comes from a fresh process."""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks import host, options, output, source
from benchmarks.costs import pretrained, small
from benchmarks.costs.measure import Figure, Fresh


class Cost(NamedTuple):
    title: str
    measure: Callable[[Fresh], list[Figure]]


COSTS = {
    "new-length": Cost("Extra time for a length not seen before, MiniLM", pretrained.new_length),
    "fixed-cost": Cost("Fixed cost of a call, guards included", pretrained.fixed_cost),
    "first-call": Cost("BERT-base with a cold cache", pretrained.first_call),
    "model-memory": Cost("Resident memory of BERT-base after three calls", pretrained.model_memory),
    "threads": Cost("Speed with eight threads a core, over that with one", pretrained.too_many_threads),
    "weight-updates": Cost("720 weight updates in place, with a call after each", small.weight_updates),
    "buffer-row": Cost("A call that writes one row of a buffer", small.buffer_row),
    "write-loop": Cost("A loop of `out[t] = h`", small.write_loop),
    "attention-memory": Cost("Peak memory of a training step through attention", small.attention_memory),
}


@dataclass
class Result:
    name: str
    title: str
    figures: list[Figure] = field(default_factory=list)
    failure: str | None = None


def _measure(name: str, fresh: Fresh) -> Result:
    cost = COSTS[name]
    try:
        return Result(name, cost.title, cost.measure(fresh))
    except Exception as error:
        traceback.print_exc()
        return Result(name, cost.title, failure=f"{type(error).__name__}: {error}".splitlines()[0])


def _print(result: Result) -> None:
    lines = [f"{output.rounded(each.value):>10} {each.unit:6}{each.label}" for each in result.figures]
    print(f"\n{result.name}: {result.title}", *lines or [f"    failed: {result.failure}"], sep="\n", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    rows = options.names(COSTS, {"all": list(COSTS)})
    parser.add_argument("--rows", type=rows, default="all", help=f"comma-separated, of {', '.join(COSTS)} (all)")
    parser.add_argument("--revision", type=options.commit, help="measure this commit (the torchweld on the path)")
    options.add_threads_and_json(parser)
    args = parser.parse_args(argv)

    facts = {"benchmark": "costs", "revision": args.revision or source.current_revision(), "threads": args.threads}
    print(f"{host.cpu_name()}, {args.threads} threads, torchweld at {facts['revision']}", flush=True)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        fresh = Fresh(args.threads, args.revision and source.export(args.revision, Path(scratch)))
        for name in args.rows:
            results.append(_measure(name, fresh))
            _print(results[-1])
            if args.json:  # after each row, so that a run that is stopped keeps its results
                output.write_json(args.json, facts | {"results": [asdict(result) for result in results]})
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
