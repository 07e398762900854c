"""sentence-transformers' models as one function from tokens to answers.

Their `forward` fills a dict with every stage's values, those of padding among them. `encode` and `predict` read one
entry. A graph that gives only that entry can skip the padding.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

PACKAGE = "sentence_transformers"
ONLY = "only_result"  # the keyword that names the one entry
PROMPT_LENGTH = "prompt_length"
_BATCH = 32


class Job(NamedTuple):
    method: str
    result: str  # the entry that it reads


_JOBS = {"SentenceTransformer": Job("encode", "sentence_embedding"), "CrossEncoder": Job("predict", "scores")}
RESULTS = dict(_JOBS.values())
OF_TEXT = {"modality": "text"}  # what `preprocess` adds to the tokens


def job_of(model: nn.Module) -> Job | None:
    """None for a subclass, whose methods may read any entry."""
    library, kind = sys.modules.get(PACKAGE), type(model)
    is_theirs = library is not None and vars(library).get(kind.__name__) is kind
    return _JOBS.get(kind.__name__) if is_theirs else None


def _forward(model: nn.Module, input: Any, *, only_result: str = "", **kwargs: Any) -> Any:
    if not only_result:
        return type(model).forward(model, input, **kwargs)
    return {only_result: type(model).forward(model, dict(input), **kwargs)[only_result]}


def offer_only_result(model: nn.Module) -> bool:
    """Lets `forward` take ONLY, unless the user has replaced it."""
    forward = vars(model).setdefault("forward", functools.partial(_forward, model))
    return getattr(forward, "func", None) is _forward


def reads_only_result(job: Job, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Of a call of the job's method."""
    return len(args) <= 1 and kwargs.get("output_value", job.result) == job.result


def ignores_prompts(model: nn.Module) -> bool:
    """Whether a prompt is only more text to it. Of the library's modules, only pooling may tell the two apart."""
    stages = list(model.children())
    are_known = all(
        type(each).__module__.startswith(f"{PACKAGE}.") and type(each).__name__ != "Router" for each in stages
    )
    return are_known and all(getattr(each, "include_prompt", True) for each in stages)


def without_unread(model: nn.Module, features: Mapping[str, Any]) -> dict[str, Any]:
    """Each length of a prompt would need a capture."""
    is_unread = PROMPT_LENGTH in features and ignores_prompts(model)
    return {name: value for name, value in features.items() if name != PROMPT_LENGTH or not is_unread}


def is_text(item: object) -> bool:
    """A text, or a pair of texts."""
    parts = item if isinstance(item, (tuple, list)) else [item]
    return bool(parts) and all(isinstance(each, str) for each in parts)


def features_of(model: Any, texts: Sequence[object]) -> Iterator[dict[str, Any]]:
    """In batches, as the job's method would make them."""
    prompt = model.prompts.get(model.default_prompt_name)
    for start in range(0, len(texts), _BATCH):
        yield dict(model.preprocess(list(texts[start : start + _BATCH]), prompt=prompt))
