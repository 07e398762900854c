"""Compares lower precision with eager in fp32, on photographs and prose that calibration did not see."""

import argparse
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks import metrics, models, options, output, tensors, worker
from benchmarks.contestant import Contestant
from benchmarks.inputs import Prose, as_arguments
from benchmarks.runners import Job

_MODELS = ["resnet50", "vit", "minilm"]


@dataclass(frozen=True)
class Score:
    model: str
    runner: str
    metric: str | None = None
    value: float | None = None
    error: float | None = None
    precision: str | None = None
    failure: str | None = None


def measure(jobs: list[Job], samples: int, cache: Path) -> list[Score]:
    """All jobs are on the same model: a classifier or a text encoder, judged by its first output."""
    name = jobs[0].model
    output.progress(f"{name}: eager in fp32")
    model, _, _ = models.load(name)
    batches = models.MODELS[name].inputs.batches("evaluation", samples)
    with torch.inference_mode():
        answers = [model(*args, **kwargs) for args, kwargs in map(as_arguments, batches)]
    expected = np.concatenate([tensors.to_arrays(answer)[0] for answer in answers])
    is_text = isinstance(models.MODELS[name].inputs, Prose)
    mask = np.concatenate([batch["attention_mask"].numpy() for batch in batches]) if is_text else None
    inputs = [tensors.to_arrays(batch) for batch in batches]
    return [_score(job, inputs, expected, mask, cache) for job in jobs]


def _score(
    job: Job, inputs: list[list[np.ndarray]], expected: np.ndarray, mask: np.ndarray | None, cache: Path
) -> Score:
    output.progress(f"{job.model}: {job.runner}")
    with Contestant(job) as contestant:
        contestant.start(inputs[0], cache)
        answers = [contestant.ask(worker.answer, sample) for sample in inputs]
        details = contestant.ask(worker.details)
    if contestant.failure:
        return Score(job.model, job.runner, failure=contestant.failure)
    actual = np.concatenate([answer[0] for answer in answers])
    if mask is None:
        metric, value = "top-1 agreement", metrics.top1_agreement(actual, expected)
    else:
        metric, value = "cosine", metrics.embedding_cosine(actual, expected, mask)
        # Nobody reads the states of padding.
        actual, expected = actual[mask == 1], expected[mask == 1]
    error = metrics.relative_error([actual], [expected])
    return Score(job.model, job.runner, metric, value, error, details["precision"])


def _print_scores(scores: list[Score], samples: int) -> None:
    table = output.new_table(left=["model", "runner", "ran in", "metric"], right=["value", "relative L2 error"])
    for score in scores:
        if score.failure:
            table.add_row(score.model, score.runner, f"failed: {score.failure}")
        else:
            value = f"{score.value:.5f}" if score.metric == "cosine" else f"{score.value:.1%}"
            table.add_row(score.model, score.runner, score.precision, score.metric, value, f"{score.error:.1e}")
    output.print_table(table)
    print(f"Against eager in fp32, on {samples} samples a model that share no photograph or sentence with calibration.")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    choices = options.names(_MODELS, {"all": _MODELS})
    parser.add_argument("--models", type=choices, default="all", help=f"comma-separated, of {', '.join(_MODELS)} (all)")
    parser.add_argument("--samples", type=options.positive, default=300, help="crops or sentences a model (300)")
    options.add_common(parser, runners="torchweld", dtype="int8")
    args = parser.parse_args(argv)

    output.print_host(args.threads, args.dtype)
    scores = []
    for model in args.models:
        jobs = [Job(runner, model, args.dtype, args.threads) for runner in args.runners]
        scores += measure(jobs, args.samples, args.cache)
    _print_scores(scores, args.samples)
    if args.json:
        results = [asdict(score) for score in scores]
        output.write_json(args.json, {"dtype": args.dtype, "samples": args.samples, "results": results})
    return int(any(score.failure for score in scores))


if __name__ == "__main__":
    sys.exit(main())
