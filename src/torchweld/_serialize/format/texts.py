"""What a saved sentence-transformers model needs beside its graph, to take texts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .errors import require, shown, typed

# Each input of the graph, and the field of a tokenizer's encoding that fills it.
FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
_METHODS, _ACTIVATIONS = ("encode", "predict"), ("identity", "sigmoid")


class Texts(NamedTuple):
    method: str
    tokenizer: Callable[[], object]  # reads its JSON, which has its truncation and padding too
    inputs: list[str]
    prompts: dict[str, str]
    default_prompt: str
    takes_prompts: bool  # not if pooling leaves them out, since the graph then depends on their length
    truncate_dim: int | None
    activation: str


def decode_texts(document: Any, part: Callable[[object], Callable[[], object]]) -> Texts:
    texts = Texts(**document | {"tokenizer": part(document["tokenizer"])})
    for word, known in ((texts.method, _METHODS), (texts.activation, _ACTIVATIONS)):
        require(word in known, f"{shown(word)} is not one of {', '.join(known)}")
    require(set(typed(texts.inputs, list, "the inputs")) <= FIELDS.keys(), "an input is not a tokenizer's")
    for prompt in (texts.default_prompt, *typed(texts.prompts, dict, "the prompts").values()):
        typed(prompt, str, "a prompt")
    typed(texts.truncate_dim or 0, int, "truncate_dim")
    return texts
