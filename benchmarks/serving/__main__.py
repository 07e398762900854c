import argparse
import sys
from pathlib import Path

import torch

from benchmarks import host, options, output
from benchmarks.metrics import WrongAnswer
from benchmarks.serving import calls, clients, neighbour, search, shapes
from benchmarks.serving.measure import Row

PARTS = {
    "encode": clients.encode,
    "search": search.search,
    "pipelines": clients.pipelines,
    "gpt2": clients.gpt2,
    "whisper": clients.whisper,
    "shapes": shapes.new_shapes,
    "memory": shapes.many_shapes,
    "batch": shapes.large_batch,
    "calls": calls.calls,
    "neighbour": neighbour.neighbour,
}


def _run(part: str, threads: int, cache: Path) -> list[Row]:
    torch.set_num_threads(threads)
    with torch.no_grad():
        return list(PARTS[part](cache) if part == "neighbour" else PARTS[part]())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving")
    parts = options.names(PARTS, {"all": list(PARTS)})
    parser.add_argument("--parts", type=parts, default="all", help=f"of {', '.join(PARTS)} (all)")
    parser.add_argument("--threads", type=options.positive, default=host.physical_cores(), help="(one a physical core)")
    cache = Path(__file__).parents[2] / "build" / "benchmarks"
    parser.add_argument("--cache", type=Path, default=cache, help="where OpenVINO's converted models are kept")
    chosen = parser.parse_args()
    print(f"{host.cpu_name()} ({' '.join(host.cpu_features())}), {chosen.threads} threads, fp32\n")
    print("| Measure | Eager | torchweld | Notes |\n|---|---|---|---|", flush=True)
    status = 0
    for part in chosen.parts:
        output.progress(f"{part}...")
        try:
            rows = _run(part, chosen.threads, chosen.cache)
        except WrongAnswer as wrong:
            rows, status = [Row(part, "", "failed", str(wrong))], 1
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
