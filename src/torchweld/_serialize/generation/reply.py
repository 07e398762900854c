"""A batch of sequences as they grow, with the cache that holds their past."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .cache import Cache
from .inputs import Source, step_inputs
from .scores import Scorer
from .steps import Steps

Criterion = Callable[[Tensor, Any], Any]  # of the tokens and the scores so far: whether each row is to stop


class Reply:
    def __init__(
        self,
        steps: Steps,
        cache: Cache,
        tokens: Tensor,
        source: Source | None,
        scorer: Scorer,
        criteria: Sequence[Criterion],
    ) -> None:
        self.tokens, self.source, self.cache, self.scorer = tokens, source, cache, scorer
        self._steps, self._criteria, self._began = steps, criteria, time.monotonic()
        self._ends = torch.tensor(scorer.options.ends, dtype=torch.int64)

    def next_logits(self) -> Tensor:
        """Feeds all tokens that the cache lacks. Where no trace holds for so many at once, it feeds fewer."""
        cache, length, count = self.cache, self.tokens.shape[1], self._steps.chunk
        while True:
            count = min(count, length - cache.length)
            given = step_inputs(
                self.tokens, self.scorer.prompt_mask, range(cache.length, cache.length + count), self.source
            )
            if step := self._steps.find(given, cache):
                logits = step()
                cache.length, count = cache.length + count, self._steps.chunk
                if cache.length == length:
                    return logits[:, -1]
            elif not (count := count // 2):
                raise ValueError(
                    f"the saved model has no graph for a batch of {len(self.tokens)} after {cache.length} tokens, "
                    "which may be past its greatest length: use torchweld.optimize on the original"
                )

    def append(self, tokens: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, tokens[:, None]], 1)

    def stops(self, tokens: Tensor, scores: object) -> Tensor:
        """Whether each of these sequences ends with its last token."""
        limit = self.scorer.options.max_time
        is_over = tokens.shape[1] >= self.scorer.longest or (
            limit is not None and time.monotonic() - self._began > limit
        )
        stops = (tokens[:, -1:] == self._ends).any(1) | is_over
        for criterion in self._criteria:
            stops = stops | criterion(tokens, scores)
        return stops
