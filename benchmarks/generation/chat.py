"""torchweld's side of the race. It lives in a process of its own, which holds one model."""

import functools
import itertools
import os
import resource
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers

import torchweld
from benchmarks.generation.clock import Clock
from benchmarks.metrics import fallbacks_of

_CHUNK = 512  # tokens, of which the second half is scored
_starts = itertools.count(0, 97)
_held: dict[str, torch.nn.Module] = {}


class Reply(NamedTuple):
    prompt_speed: float  # tokens a second
    decoding_speed: float


def _words(*texts: str) -> str:
    return " ".join(" ".join(texts).split())


def _licences(*names: str) -> str:
    return _words(*(Path("/usr/share/common-licenses", name).read_text() for name in names))


@functools.cache
def _tokens(name: str, text: str) -> torch.Tensor:
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]


def _chunks(name: str, text: str, count: int) -> torch.Tensor:
    return _tokens(name, text)[: count * _CHUNK].view(count, 1, _CHUNK)


def _prompts(name: str, batch: int, length: int) -> dict[str, torch.Tensor]:
    """Text that no earlier prompt began with."""
    tokens = _tokens(name, _words(topics["specialnames"], topics["types"]))
    ids = torch.stack([tokens[start : start + length] for start in itertools.islice(_starts, batch)])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _load(name: str, **options: object) -> torch.nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", torchweld.AccuracyWarning)
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def set_up(threads: int, cache: str) -> None:
    os.environ["TORCHWELD_CACHE"] = cache
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)


def _generate(model: torch.nn.Module, inputs: dict[str, torch.Tensor], count: int, clock: Clock) -> None:
    """Greedily. It looks for the end of text as usual, but for a token that cannot come."""
    model.generate(
        **inputs, max_new_tokens=count, eos_token_id=model.config.vocab_size, do_sample=False, streamer=clock
    )


def start(name: str, dtype: str, length: int) -> tuple[float, float]:
    """The seconds from `optimize` to the first token, and to the third, by when everything is compiled."""
    model, inputs, clock = _load(name), _prompts(name, 1, length), Clock()
    began = time.perf_counter()
    _held[name] = torchweld.optimize(model, dtype=getattr(torch, dtype))
    _generate(_held[name], inputs, 8, clock)
    return clock[1] - began, clock[3] - began


def reply(name: str, length: int, count: int, batch: int = 1) -> Reply:
    inputs, clock = _prompts(name, batch, length), Clock()
    began = time.perf_counter()
    _generate(_held[name], inputs, count + 1, clock)
    return Reply(batch * length / (clock[1] - began), batch * count / (clock[-1] - clock[1]))


def save(name: str, path: Path) -> None:
    torchweld.save(_held[name], path)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def fallbacks(name: str) -> list[str]:
    return fallbacks_of(torchweld.explain(_held[name]))


def divergences(name: str, dtypes: list[str]) -> dict[str, float]:
    """The mean KL divergence of the next token from the fp32 model's, on English prose."""
    prose = _chunks(name, _words(topics["naming"])[:6000] + "\n\n" + _licences("GPL-3"), 6)
    other = [*_chunks(name, _words(topics["types"]), 4), *_chunks(name, _licences("Artistic", "CC0-1.0"), 4)]

    def scores(model: torch.nn.Module) -> torch.Tensor:
        logits = [model(input_ids=chunk, use_cache=False).logits[0, _CHUNK // 2 : -1] for chunk in prose]
        return torch.cat(logits).float().log_softmax(-1)

    exact, model, found = scores(_load(name, dtype=torch.float32)), _load(name), {}
    for label in dtypes:
        dtype, _, calibrated = label.partition(", ")
        batches = [{"input_ids": chunk, "use_cache": False} for chunk in other] if calibrated else None
        fast = torchweld.optimize(model, dtype=getattr(torch, dtype), calibration=batches)
        found[label] = float((exact.exp() * (exact - scores(fast))).sum(-1).mean())
    return found
