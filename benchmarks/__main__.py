"""Races eager, Inductor, ONNX Runtime, OpenVINO, zentorch and torchweld: one process each, taking turns."""

import argparse
import sys
from dataclasses import asdict

from benchmarks import models, options, output
from benchmarks.lead import leads, mean_lead
from benchmarks.race import choose_reference, geometric_means, race
from benchmarks.report import print_report
from benchmarks.runners import Job


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--models",
        type=options.names(models.MODELS, models.SETS),
        default="default",
        help=f"comma-separated, of {', '.join(models.MODELS)}; or of the sets {', '.join(models.SETS)}",
    )
    parser.add_argument("--rounds", type=options.positive, default=15, help="turns that each runner takes (15)")
    parser.add_argument("--batch", type=options.positive, default=1, help="samples in each call (1)")
    parser.add_argument("--scaling", action="store_true", help="also race each runner against itself on one thread")
    options.add_common(parser, runners="all", dtype="fp32")
    args = parser.parse_args(argv)

    output.print_host(args.threads, args.dtype, args.batch)
    results = []
    for model in args.models:
        jobs = [Job(runner, model, args.dtype, args.threads, args.batch) for runner in args.runners]
        results += race(jobs, args.rounds, args.cache, output.progress, args.scaling)

    reference = choose_reference(args.runners)
    print_report(results, reference, args.rounds)
    if args.json:
        settings = {name: getattr(args, name) for name in ("dtype", "threads", "batch", "rounds")} | {
            "reference": reference
        }
        figures = {"results": [asdict(result) for result in results], "geometric_means": geometric_means(results)}
        lead_by_model = leads(results)
        figures["leads"] = {model: asdict(lead) for model, lead in lead_by_model.items()}
        figures["mean_lead"] = mean_lead(lead_by_model)
        output.write_json(args.json, {"benchmark": "race"} | settings | figures)
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
