"""The costs that are measured on transformers' MiniLM and BERT-base."""

import random
import statistics
import time
from functools import partial

import torch
import transformers

import torchweld
from benchmarks import host, models
from benchmarks.costs.measure import Figure, Fresh
from benchmarks.costs.small import in_kernels
from benchmarks.serving.measure import kernel_seconds, resident_megabytes, timed
from benchmarks.tensors import Recorded, require_right

_LENGTHS = range(2, 129)
_LAG = 8  # calls by which the second pass follows the first


def _tokens(length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 2000, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def new_length(fresh: Fresh) -> list[Figure]:
    return fresh(_new_length)


def _new_length() -> list[Figure]:
    """The two passes run side by side, since a machine drifts by more than the difference between them."""
    model, _, example = models.load("minilm")
    fast = torchweld.optimize(model)
    for _ in range(3):
        fast(**example)
    lengths = [length for length in _LENGTHS if length != example["input_ids"].shape[1]]
    random.Random(0).shuffle(lengths)
    inputs = [_tokens(length) for length in lengths]
    calls = [partial(fast, **tokens) for tokens in inputs]
    first, second = [], []
    for index in range(len(calls) + _LAG):
        if index < len(calls):
            first.append(timed(calls[index]))
        if index >= _LAG:
            second.append(timed(calls[index - _LAG]))
    for tokens in inputs[::8]:
        require_right("a new length", fast(**tokens), model(**tokens))
    extra = [(new - repeated) * 1e3 for new, repeated in zip(first, second)]
    return [
        Figure("mean", statistics.mean(extra), "ms"),
        Figure("median", statistics.median(extra), "ms"),
        Figure("worst", max(extra), "ms"),
        in_kernels(fast),
    ]


def fixed_cost(fresh: Fresh) -> list[Figure]:
    return [
        Figure("MiniLM, 32 tokens", fresh(_outside_kernels, "minilm", 150) * 1e6, "µs"),
        Figure("BERT-base, 128 tokens", fresh(_outside_kernels, "bert", 16) * 1e6, "µs"),
    ]


def _outside_kernels(name: str, calls: int) -> float:
    """The kernels really run, so each call finds Python's code and data as cold as the last one left them."""
    model, _, example = models.load(name)
    fast = torchweld.optimize(model)
    for _ in range(3):
        fast(**example)
    means = []
    for _ in range(5):
        before = kernel_seconds(fast)
        began = time.perf_counter()
        for _ in range(calls):
            fast(**example)
        seconds = time.perf_counter() - began
        means.append((seconds - (kernel_seconds(fast) - before)) / calls)
    require_right(name, fast(**example), model(**example))
    return statistics.median(means)


def first_call(fresh: Fresh) -> list[Figure]:
    return fresh(_first_call)


def _first_call() -> list[Figure]:
    """The second call is timed too, so that work put off until then shows."""
    model, _, example = models.load("bert")
    began = time.perf_counter()
    fast = torchweld.optimize(model)
    answer = fast(**example)
    first = time.perf_counter() - began
    call = Recorded(partial(fast, **example))
    second = timed(call)
    require_right("the first calls", [answer, call.last], [model(**example)] * 2)
    return [Figure("`optimize` and the first call", first, "s"), Figure("the second call", second, "s")]


def too_many_threads(fresh: Fresh) -> list[Figure]:
    return fresh(_too_many_threads)


def _too_many_threads() -> list[Figure]:
    model, _, example = models.load("minilm")
    chat = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    reply = {"inputs": _tokens(24)["input_ids"], "max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False}
    calls = {
        "MiniLM": (partial(torchweld.optimize(model), **example), model(**example), 30),
        "`generate`, SmolLM2-135M": (partial(torchweld.optimize(chat).generate, **reply), chat.generate(**reply), 1),
    }
    cores, figures = torch.get_num_threads(), []
    for label, (call, expected, count) in calls.items():
        seconds: dict[int, list[float]] = {cores: [], 8 * cores: []}
        for threads in [*seconds] * 4:
            torch.set_num_threads(threads)
            require_right(label, call(), expected)
            seconds[threads].append(statistics.median(timed(call) for _ in range(count)))
        figures.append(Figure(label, statistics.median(few / many for few, many in zip(*seconds.values())), "times"))
    return figures


def model_memory(fresh: Fresh) -> list[Figure]:
    eager, ours = fresh(_growth, False), fresh(_growth, True)
    return [
        Figure("over eager's", ours / eager, "times"),
        Figure("torchweld", ours, "MiB"),
        Figure("eager", eager, "MiB"),
    ]


def _growth(optimized: bool) -> float:
    # Importing the model's code comes first. It would add the same to both sides, and so shrink their ratio.
    architecture, tokens = transformers.BertModel, _tokens(128)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    before = resident_megabytes()
    model = architecture.from_pretrained("google-bert/bert-base-uncased", dtype=torch.float32).eval()
    called = torchweld.optimize(model) if optimized else model
    for _ in range(3):
        answer = called(**tokens)
    growth = host.resident_bytes() / 2**20 - before
    require_right("the third call", answer, model(**tokens))
    return growth
