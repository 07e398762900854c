"""Takes a sentence-transformers model's tokenizer and settings, and tests them against the model's own `preprocess`."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import nn

from ..._integrations import sentences
from ..._tuning.warmup import unstrict
from ..format.errors import require
from ..format.texts import FIELDS, Texts
from .methods import TextMethods

_PROBES = ["  Two Words, déjà vu: 東京\t42\n", "a", "", "Many more words than any model takes. " * 2000]
_ACTIVATIONS = {nn.Identity: "identity", nn.Sigmoid: "sigmoid"}


def record_texts(fast: Any, job: sentences.Job) -> Texts:
    """Also calls the model as the loaded one will, so that it has that graph."""
    is_ranker, prompts = job.method == "predict", {name: each or "" for name, each in fast.prompts.items()}
    probes: list[Any] = list(zip(_PROBES, reversed(_PROBES))) if is_ranker else _PROBES
    activation = type(fast.activation_fn) if is_ranker else nn.Identity
    require(activation in _ACTIVATIONS, f"its activation, {activation.__name__}, is neither Identity nor Sigmoid")
    inputs = [name for name in fast.preprocess(probes[:1]) if name in FIELDS]
    tokenizer = _tokenizer_of(fast)
    texts = Texts(
        job.method,
        lambda: tokenizer,
        inputs,
        prompts,
        prompts.get(fast.default_prompt_name, ""),
        sentences.ignores_prompts(fast),
        getattr(fast, "truncate_dim", None),
        _ACTIVATIONS[activation],
    )
    require(texts.takes_prompts or not texts.default_prompt, "its pooling leaves its prompt out")
    methods = TextMethods(texts, fast)
    for prompt in ("", "A prompt: "):
        theirs, ours = dict(fast.preprocess(probes, prompt=prompt)), methods.features(probes, prompt)
        theirs.pop(sentences.PROMPT_LENGTH, None)
        same = ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in inputs)
        require(same, "it does more to a text than its tokenizer does")
    with torch.no_grad(), unstrict(fast):
        fast(
            methods.features([("a b", "c"), ("a", "b")] if is_ranker else ["a b c", "a"], ""),
            **{sentences.ONLY: job.result},
        )
    return texts


def _tokenizer_of(fast: Any) -> object:
    outer = getattr(fast, "tokenizer", None)
    inner = getattr(outer, "backend_tokenizer", None)
    require(outer is not None and inner is not None, "its tokenizer is not one of the tokenizers library")
    assert outer is not None and inner is not None
    own = type(inner).from_str(inner.to_str())
    own.enable_truncation(min(fast.max_seq_length, 2**31), direction=outer.truncation_side)
    own.enable_padding(
        direction=outer.padding_side,
        pad_id=outer.pad_token_id,
        pad_type_id=outer.pad_token_type_id,
        pad_token=outer.pad_token,
    )
    return json.loads(own.to_str())
