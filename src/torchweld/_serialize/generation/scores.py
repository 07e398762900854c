"""From a step's logits to the scores by which the next token is chosen, in transformers' order."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .options import Options, listed

Processor = Callable[[Tensor, Tensor], Tensor]  # of the tokens so far and the scores


@dataclass(frozen=True)
class Scorer:
    options: Options
    prompt_mask: Tensor
    longest: int
    processors: Sequence[Processor]  # the caller's

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        options, scores = self.options, logits.to(torch.float32, copy=True)
        if options.repetition_penalty != 1 or options.no_repeat_ngram_size or options.bad_words_ids:
            for row, (each, padding) in enumerate(zip(tokens.tolist(), self.prompt_mask.argmax(1).tolist())):
                self._penalize(scores[row], each[padding:])
                _ban(scores[row], list(self._completions(each)))
        length, prompt = tokens.shape[1], self.prompt_mask.shape[1]
        _ban(scores, options.ends if length < options.shortest(prompt) else [])
        for forced, at in ((options.forced_bos_token_id, 1), (options.forced_eos_token_id, self.longest - 1)):
            if forced is not None and length == at:
                scores.fill_(-math.inf)[:, listed(forced)] = 0
        _ban(scores, options.suppress_tokens)
        first_free = prompt + (prompt == 1 and options.forced_bos_token_id is not None)
        _ban(scores, options.begin_suppress_tokens if length == first_free else [])
        for processor in self.processors:
            scores = processor(tokens, scores)
        scores = self._narrowed(scores) if options.do_sample else scores
        return scores.log_softmax(-1) if options.renormalize_logits else scores

    def _penalize(self, scores: Tensor, seen: list[int]) -> None:
        penalty, places = self.options.repetition_penalty, torch.tensor(seen)
        scores[places] = torch.where(scores[places] < 0, scores[places] * penalty, scores[places] / penalty)

    def _completions(self, tokens: list[int]) -> Iterator[int]:
        """The tokens that would finish a bad word, or an n-gram that has come before."""
        size, ends = self.options.no_repeat_ngram_size, [[each] for each in self.options.ends]
        repeats = (tokens[at : at + size] for at in range(len(tokens) - size + 1 if size else 0))
        for *start, last in (*(word for word in self.options.bad_words_ids if list(word) not in ends), *repeats):
            if not start or tokens[-len(start) :] == start:
                yield last

    def _narrowed(self, scores: Tensor) -> Tensor:
        """To the tokens that may be drawn. The likeliest always may."""
        options = self.options
        scores = scores / options.temperature
        if options.top_k:
            least = scores.topk(min(options.top_k, scores.shape[1])).values[:, -1:]
            scores = scores.masked_fill(scores < least, -math.inf)
        if options.top_p < 1:
            # After top_k few are left, and sorting the whole vocabulary would take as long as a small model.
            left, places = scores.topk(int((scores > -math.inf).sum(1).max()))
            is_in_tail = (left.flip(1).softmax(1).cumsum(1) <= 1 - options.top_p).flip(1)
            is_in_tail[:, :1] = False
            scores = scores.scatter(1, places, left.masked_fill(is_in_tail, -math.inf))
        if options.min_p:
            chances = scores.softmax(1)
            scores = scores.masked_fill(chances < options.min_p * chances.amax(1, keepdim=True), -math.inf)
        return scores


def _ban(scores: Tensor, tokens: Sequence[int]) -> None:
    if known := [each for each in tokens if 0 <= each < scores.shape[-1]]:
        scores[..., known] = -math.inf
