"""Races this checkout against a git revision: two long-lived processes, taking turns on each model."""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks import host, metrics, models, options, output, process, source, worker
from benchmarks.race import TURN_SECONDS, eager_answer
from benchmarks.runners import Job

_PRECISIONS = ["fp32", "bf16", "int8"]
_CALIBRATION_BATCHES = 4  # more would change the scales, but not the work


@dataclass
class Result:
    model: str
    dtype: str
    failure: str | None = None
    speed: float | None = None  # this checkout's over the revision's
    seconds: float | None = None
    baseline_seconds: float | None = None
    round_speeds: list[float] = field(default_factory=list)
    new_fallbacks: list[str] = field(default_factory=list)


def race(ours: Executor, baseline: Executor, job: Job, rounds: int, scratch: Path) -> Result:
    inputs, expected = eager_answer(job.model, job.batch)
    times: dict[Executor, list[float]] = {ours: [], baseline: []}
    try:
        for side in times:
            side.submit(worker.start, job, inputs, tempfile.mkdtemp(dir=scratch)).result()
            side.submit(worker.expect, expected).result()
        for index in range(rounds):
            for side in (ours, baseline) if index % 2 else (baseline, ours):
                times[side].append(side.submit(worker.take_turn, TURN_SECONDS).result())
        fallbacks = {side: set(side.submit(worker.details).result()["fallback_reasons"]) for side in times}
    except Exception as error:
        culprit = "this checkout" if side is ours else "the revision"
        return Result(job.model, job.dtype, f"{culprit}: {type(error).__name__}: {error}".splitlines()[0])
    return Result(
        job.model,
        job.dtype,
        speed=metrics.speed_over(times[baseline], times[ours]),
        seconds=statistics.median(times[ours]),
        baseline_seconds=statistics.median(times[baseline]),
        round_speeds=[theirs / mine for theirs, mine in zip(times[baseline], times[ours])],
        new_fallbacks=sorted(fallbacks[ours] - fallbacks[baseline]),
    )


def _print(result: Result) -> None:
    if result.failure:
        figures = f"failed in {result.failure}"
    else:
        figures = f"{result.speed:.3f}  ({result.seconds * 1e3:.2f} ms, was {result.baseline_seconds * 1e3:.2f} ms)"
    print(f"{result.model:16}{result.dtype:6}{figures}", flush=True)
    for reason in result.new_fallbacks:
        print(f"    new fallback: {reason}", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.revision", description=__doc__)
    parser.add_argument("revision", type=options.commit, help="the commit to race against")
    names = options.names(models.MODELS, models.SETS)
    parser.add_argument("--models", type=names, default="default", help="as in `python -m benchmarks` (default)")
    precisions = options.names(_PRECISIONS, {"all": _PRECISIONS})
    parser.add_argument("--dtype", type=precisions, default="fp32", help="of fp32, bf16, int8, or all (fp32)")
    parser.add_argument("--rounds", type=options.positive, default=15, help="turns that each side takes (15)")
    options.add_threads_and_json(parser)
    args = parser.parse_args(argv)

    facts = {"benchmark": "revision", "revision": source.current_revision(), "baseline": args.revision}
    facts |= {"threads": args.threads, "rounds": args.rounds}
    print(f"{host.cpu_name()}, {args.threads} threads: speed of {facts['revision']} over {args.revision}", flush=True)
    results = []
    with tempfile.TemporaryDirectory() as scratch, process.spawn() as ours, process.spawn() as baseline:
        baseline.submit(source.use, source.export(args.revision, Path(scratch))).result()
        for model in args.models:
            for dtype in args.dtype:
                job = Job("torchweld", model, dtype, args.threads, calibration_batches=_CALIBRATION_BATCHES)
                results.append(race(ours, baseline, job, args.rounds, Path(scratch)))
                _print(results[-1])
                if args.json:  # after each race, so that a run that is stopped keeps its results
                    output.write_json(args.json, facts | {"results": [asdict(result) for result in results]})
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
