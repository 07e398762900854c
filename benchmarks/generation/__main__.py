"""Races `generate` against llama.cpp. The two take turns, and every prompt is new in its text and its length."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks import host, options, output, process
from benchmarks.generation import loaded
from benchmarks.generation.llama_cpp import FORMATS, LlamaCpp

_MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
_PARTS = ["speed", "depth", "batch", "file", "divergence"]
_FIRST_PROMPT, _PROMPT, _REPLY, _DEPTH, _SHORT_REPLY, _BATCH = 32, 256, 300, 4096, 64, 8


def _row(figure: str, ours: float, theirs: float | None = None, ratio: float | None = None) -> dict:
    return {"figure": figure, "torchweld": ours, "llama.cpp": theirs, "ratio": ratio}


def _raced(figure: str, pairs: list[tuple[float, float]]) -> dict:
    ours, theirs = map(statistics.median, zip(*pairs))
    return _row(figure, ours, theirs, statistics.median(a / b for a, b in pairs))


def _starts(saved: Path, peers: Path, threads: int) -> Iterator[dict]:
    yield _raced("The saved file, MiB", [(saved.stat().st_size / 2**20, peers.stat().st_size / 2**20)])
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            with process.spawn() as child:
                found = child.submit(loaded.start, str(saved), threads, cache, _FIRST_PROMPT, _SHORT_REPLY).result()
            figures = "Seconds to the first token", "Seconds to the third token", "Growth in memory over the file"
            yield from (_row(f"{figure}, loaded {state}", value) for figure, value in zip(figures, found))


def _speeds(name: str, dtype: str, args: argparse.Namespace) -> Iterator[dict]:
    from benchmarks.generation import chat  # here, so that a loaded model's process imports no transformers

    peer, threads = LlamaCpp(args.llama_cpp), args.threads
    file = peer.file_of(name, dtype)
    with tempfile.TemporaryDirectory() as cache, process.spawn() as child:

        def call(function, *arguments):
            return child.submit(function, *arguments).result()

        call(chat.set_up, threads, cache)
        first, third = call(chat.start, name, dtype, _FIRST_PROMPT)
        yield _row("Seconds to the first token, cold", first)
        yield _row("Seconds to the third token, cold", third)
        pairs = defaultdict(list)
        for turn in range(args.rounds if "speed" in args.parts else 0):
            length = _PROMPT + turn - args.rounds // 2
            prompt, decoding = call(chat.reply, name, length, _REPLY)
            pairs["Decoding, tokens/s"].append((decoding, peer.speed(file, threads, reply=_REPLY, depth=length)))
            pairs["The prompt, tokens/s"].append((prompt, peer.speed(file, threads, prompt=length)))
        yield from (_raced(figure, each) for figure, each in pairs.items())
        yield _row("Peak memory, MiB", call(chat.peak_megabytes))
        if "batch" in args.parts:
            turns = [[call(chat.reply, name, _FIRST_PROMPT, _SHORT_REPLY, n) for n in (_BATCH, 1)] for _ in range(3)]
            gains = [many.decoding_speed / one.decoding_speed for many, one in turns]
            yield _row(f"A batch of {_BATCH} over a batch of 1", statistics.median(gains))
        if "depth" in args.parts:
            ours = call(chat.reply, name, _DEPTH, _SHORT_REPLY).decoding_speed
            theirs = peer.speed(file, threads, reply=_SHORT_REPLY, depth=_DEPTH)
            yield _raced(f"Decoding at a depth of {_DEPTH:,}, tokens/s", [(ours, theirs)])
        if reasons := call(chat.fallbacks, name):
            raise RuntimeError(f"{name} fell back: {reasons}")
        if "file" in args.parts:
            call(chat.save, name, saved := Path(cache, "model.weld"))
            yield from _starts(saved, file, threads)


def _rows(size: str, args: argparse.Namespace) -> Iterator[dict]:
    from benchmarks.generation import chat

    name = _MODELS[size]
    for dtype in args.dtype if set(args.parts) - {"divergence"} else ():
        yield from ({"model": size, "dtype": dtype} | row for row in _speeds(name, dtype, args))
    if "divergence" in args.parts:
        labels = [*args.dtype, *["int4, calibrated"] * ("int4" in args.dtype)]
        with tempfile.TemporaryDirectory() as cache, process.spawn() as child:
            child.submit(chat.set_up, args.threads, cache).result()
            for label, value in child.submit(chat.divergences, name, labels).result().items():
                yield {"model": size, "dtype": label} | _row("KL divergence", value)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its folder, which `make generation` fills")
    for flag, choices, default in (("models", _MODELS, "360M"), ("dtype", FORMATS, "all"), ("parts", _PARTS, "all")):
        kind = options.names(choices, {"all": list(choices)})
        parser.add_argument(
            f"--{flag}", type=kind, default=default, help=f"of {', '.join(choices)}, or all ({default})"
        )
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes (3)")
    options.add_threads_and_json(parser)
    args = parser.parse_args(argv)

    print(f"{host.cpu_name()}, {args.threads} threads: torchweld, llama.cpp, and their ratio", flush=True)
    results = []
    for size in args.models:
        for row in _rows(size, args):
            results.append(row)
            figures = [output.rounded(row[key]) for key in ("torchweld", "llama.cpp", "ratio") if row[key] is not None]
            print(f"{size:6}{row['dtype']:18}{row['figure']:46}", *figures, sep="  ", flush=True)
            if args.json:
                output.write_json(args.json, {"benchmark": "generation", "threads": args.threads, "results": results})
    return 0


if __name__ == "__main__":
    sys.exit(main())
