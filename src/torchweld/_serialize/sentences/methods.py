"""The methods that take texts. Their arguments and results are sentence-transformers'."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._integrations import sentences
from ..._progress import counting
from ..format.texts import FIELDS, Texts


class TextMethods:
    def __init__(self, texts: Texts, model: Callable[..., Any]) -> None:
        self._texts, self._model = texts, model

    def by_name(self) -> dict[str, Callable[..., Any]]:
        return (
            {"encode": self.encode} if self._texts.method == "encode" else {"predict": self.predict, "rank": self.rank}
        )

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import tokenizers

        return tokenizers.Tokenizer.from_str(json.dumps(self._texts.tokenizer()))

    def features(self, items: Sequence[Any], prompt: str) -> dict[str, Any]:
        prompted = [prompt + item if isinstance(item, str) else (prompt + item[0], *item[1:]) for item in items]
        encodings = self._tokenizer.encode_batch_fast(prompted)
        columns = {name: [getattr(each, FIELDS[name]) for each in encodings] for name in self._texts.inputs}
        return {name: torch.tensor(rows, device="cpu") for name, rows in columns.items()} | sentences.OF_TEXT

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        prompts = self._texts.prompts
        if prompt is None and name is not None and name not in prompts:
            raise ValueError(f"the model has no prompt named {name!r}, only {list(prompts)}")
        if prompt is None:
            prompt = self._texts.default_prompt if name is None else prompts[name]
        if prompt and not self._texts.takes_prompts:
            raise ValueError("this model's pooling leaves prompts out, which a saved model cannot do")
        return prompt

    def _run(self, items: list[Any], prompt: str, batch_size: int, shows_progress: bool | None) -> Tensor:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        for index, item in enumerate(items):
            if not sentences.is_text(item):
                raise TypeError(f"input {index} is not a text or a pair of texts, but a {type(item).__name__}")
        order = sorted(range(len(items)), key=lambda at: -len("".join(items[at])))
        starts, name, results = range(0, len(items), batch_size), sentences.RESULTS[self._texts.method], []
        for start in counting(starts, "Batches") if shows_progress else starts:
            features = self.features([items[at] for at in order[start : start + batch_size]], prompt)
            with torch.no_grad():
                results.append(self._model(features, **{sentences.ONLY: name})[name])
        return (
            torch.cat(results)[torch.tensor(order, device="cpu").argsort()] if items else torch.zeros(0, device="cpu")
        )

    def encode(
        self,
        inputs: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        *,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> Any:
        items = [inputs] if isinstance(inputs, str) else list(inputs)
        embeddings = self._run(items, self._prompt(prompt_name, prompt), batch_size, show_progress_bar)
        embeddings = embeddings[..., : self._texts.truncate_dim if truncate_dim is None else truncate_dim]
        embeddings = F.normalize(embeddings, dim=-1) if normalize_embeddings else embeddings
        return _converted(embeddings, isinstance(inputs, str), convert_to_numpy, convert_to_tensor)

    def predict(
        self,
        inputs: Iterable[Any],
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        activation_fn: Callable[[Tensor], Tensor] | None = None,
        apply_softmax: bool = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
    ) -> Any:
        items = [inputs] if isinstance(inputs, str) else list(inputs)
        is_single = bool(items) and isinstance(items[0], str)
        pairs = [each if isinstance(each, str) else tuple(each) for each in ([items] if is_single else items)]
        if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
            raise ValueError("predict takes a pair of texts, or a list of pairs")
        scores = self._run(pairs, self._prompt(prompt_name, prompt), batch_size, show_progress_bar).float()
        if activation_fn is not None or self._texts.activation == "sigmoid":
            scores = (activation_fn or torch.sigmoid)(scores)
        scores = scores.squeeze(1) if scores.dim() > 1 else scores
        scores = scores.softmax(1) if apply_softmax and scores.dim() > 1 else scores
        return _converted(scores, is_single, convert_to_numpy, convert_to_tensor)

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        scores = self.predict([(query, each) for each in documents], **options, convert_to_tensor=True)
        if scores.dim() > 1:
            raise ValueError("rank needs a model with one label: use predict")
        hits: list[dict[str, Any]] = [
            {"corpus_id": at, "score": score} | ({"text": documents[at]} if return_documents else {})
            for at, score in enumerate(scores.tolist())
        ]
        return sorted(hits, key=lambda hit: -hit["score"])[:top_k]


def _converted(rows: Tensor, is_single: bool, to_numpy: bool, to_tensor: bool) -> Any:
    result: Any = rows if to_tensor else rows.float().numpy() if to_numpy else list(rows)
    return result[0] if is_single else result
