"""transformers' processors that suppress tokens search the whole vocabulary at each step. These do not."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor

METHOD = "_get_logits_processor"  # of a model that generates
_LIBRARY = "transformers.generation.logits_process"


@dataclass(frozen=True)
class _Suppress:
    original: Any  # which may be changed between steps

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if hasattr(self.original, "begin_index"):
            return self.original(input_ids, scores) if input_ids.shape[-1] == self.original.begin_index else scores
        tokens = self.original.suppress_tokens.long()
        return scores.index_fill(-1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])], -math.inf)


def quickened(processors: Any) -> Any:
    """Subclasses and patched classes stay as they are."""
    library = vars(sys.modules[_LIBRARY])
    kinds = library.get("SuppressTokensLogitsProcessor"), library.get("SuppressTokensAtBeginLogitsProcessor")
    return type(processors)(
        _Suppress(each) if type(each) in kinds and type(each).__call__.__module__ == _LIBRARY else each
        for each in processors
    )
