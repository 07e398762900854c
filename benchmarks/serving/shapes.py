"""What a new shape costs in time, and many or large ones in memory."""

import itertools
import random
import statistics
from collections.abc import Iterator
from functools import partial

import torch

import torchweld
from benchmarks import models, process, tensors
from benchmarks.serving.measure import Row, in_turns, milliseconds, peak_megabytes, resident_megabytes, timed


def _tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 2000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _warm(model: torch.nn.Module) -> torch.nn.Module:
    """Strict, so that a capture among the timed calls is an error."""
    fast = torchweld.optimize(model)
    torchweld.warmup(fast, [_tokens(2, 70)], strict=True)
    return fast


def new_shapes() -> Iterator[Row]:
    model = models.load("bert")[0]
    fast = _warm(model)
    shapes = [(1, 1), (1, 512), *random.Random(0).sample(list(itertools.product((1, 2), range(2, 25))), 13)]
    extras = {model: [], fast: []}
    for shape in shapes:
        tokens = _tokens(*shape)
        calls = {each: tensors.Recorded(partial(each, **tokens)) for each in extras}
        for each, call in calls.items():
            extras[each].append(timed(call) - timed(call))
        tensors.require_right(f"torchweld at {shape}", calls[fast].last, calls[model].last)
    medians = (milliseconds(statistics.median(times)) for times in extras.values())
    yield Row("A new shape over a repeat, BERT-base, median", *medians, "no capture; lengths 1 and 512 included")


def many_shapes() -> Iterator[Row]:
    """One narrow layer keeps this short. What is kept for a shape does not depend on the width."""
    config = models.transformers.BertConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    model = models.transformers.BertModel(config).eval()
    shapes = sorted(itertools.product(range(1, 21), range(1, 101)), key=lambda _: random.random())
    growth = []
    for each in (model, _warm(model)):
        sizes = []
        for part in ([(20, 100), *shapes[:500]], shapes[500:]):
            for shape in part:
                each(**_tokens(*shape))
            sizes.append(resident_megabytes())
        growth.append(f"{sizes[1] - sizes[0]:+.1f} MiB")
    yield Row("Memory from the 500th to the 2,000th shape, a small BERT", *growth)


def _at_two_batches(optimized: bool, threads: int) -> tuple[list[float], list[float]]:
    torch.set_num_threads(threads)
    eager = models.load("minilm")[0]
    model = _warm(eager) if optimized else eager
    with torch.no_grad():
        model(**_tokens(1, 2))
        batches = [_tokens(batch, 64) for batch in (8, 80)]
        calls = [partial(model, **tokens) for tokens in batches]
        # Memory that the smaller batch made the process keep serves the larger one too.
        base = resident_megabytes()
        peaks = [resident_megabytes() - base + peak_megabytes(call) for call in calls]
        recorded = [tensors.Recorded(call) for call in calls]
        times = in_turns(recorded, 3)
        tensors.require_right("torchweld", [call.last for call in recorded], [eager(**tokens) for tokens in batches])
        return times, peaks


def large_batch() -> Iterator[Row]:
    """In fresh processes, since every model of a process draws on the same working memory."""
    results = []
    for optimized in (False, True):
        with process.spawn() as fresh:
            results.append(fresh.submit(_at_two_batches, optimized, torch.get_num_threads()).result())
    times, peaks = zip(*results)
    ratios = (f"{large / small:.1f} times ({milliseconds(large)})" for small, large in times)
    yield Row("Time of batch 80 over batch 8, MiniLM", *ratios)
    yield Row(
        "Working memory at batch 8 and 80, MiniLM", *(f"{small:.0f} and {large:.0f} MiB" for small, large in peaks)
    )
