"""The ways to choose tokens: the likeliest, a random draw, and beam search."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .options import Options
from .reply import Reply

_OUT_OF_THE_RACE = -1e9


def _histories(options: Options) -> dict[str, tuple[Tensor, ...]]:
    wanted = {"scores": options.output_scores, "logits": options.output_logits}
    return {name: () for name, is_wanted in wanted.items() if is_wanted and options.return_dict_in_generate}


def _remember(histories: dict[str, tuple[Tensor, ...]], **latest: Tensor) -> None:
    for name in histories:
        histories[name] += (latest[name].float(),)


def token_by_token(reply: Reply, streamer: Any) -> dict[str, object]:
    options = reply.scorer.options
    histories, has_ended = _histories(options), torch.zeros(len(reply.tokens), dtype=torch.bool)
    while not has_ended.all():
        logits = reply.next_logits()
        scores = reply.scorer(reply.tokens, logits)
        _remember(histories, scores=scores, logits=logits)
        chosen = scores.softmax(1).multinomial(1)[:, 0] if options.do_sample else scores.argmax(1)
        chosen = chosen.masked_fill(has_ended, options.padding) if options.ends else chosen
        reply.append(chosen)
        has_ended |= reply.stops(reply.tokens, histories.get("scores"))
        if streamer is not None:
            streamer.put(chosen)
    return {"sequences": reply.tokens, **histories}


class _Finished:
    """The best sequences that have ended for one prompt, by their score for each token."""

    def __init__(self, options: Options) -> None:
        self.best: list[tuple[float, Tensor]] = []
        self.is_closed, self._options = False, options

    def add(self, tokens: Tensor, total: float, count: int) -> None:
        found = [*self.best, (total / count**self._options.length_penalty, tokens)]
        self.best = sorted(found, key=lambda each: -each[0])[: self._options.num_beams]

    def close_if_unbeatable(self, best_total: float, count: int, most: int) -> None:
        options = self._options
        count = most if options.early_stopping == "never" and options.length_penalty > 0 else count
        if len(self.best) == options.num_beams:
            is_behind = best_total / count**options.length_penalty <= self.best[-1][0]
            self.is_closed |= is_behind or options.early_stopping is True


def beam_search(reply: Reply) -> dict[str, object]:
    """The reply has a row for each beam of each prompt."""
    options, prompt = reply.scorer.options, reply.tokens.shape[1]
    beams, histories = options.num_beams, _histories(options)
    finished = [_Finished(options) for _ in range(len(reply.tokens) // beams)]
    first_rows = torch.arange(len(finished))[:, None] * beams
    totals = torch.tensor([0] + [_OUT_OF_THE_RACE] * (beams - 1)).repeat(len(finished), 1)
    while True:
        logits = reply.next_logits().float()
        scores = reply.scorer(reply.tokens, logits.log_softmax(1))
        _remember(histories, scores=scores, logits=logits)
        # So many that enough go on, even if every beam ends here.
        totals, places = (
            (scores + totals.view(-1, 1)).view(len(finished), -1).topk(beams * (1 + max(len(options.ends), 1)))
        )
        rows, chosen = first_rows + places // scores.shape[1], places % scores.shape[1]
        candidates = torch.cat([reply.tokens[rows], chosen[..., None]], 2)
        stops = reply.stops(candidates.flatten(0, 1), histories.get("scores")).view_as(rows)
        count = candidates.shape[2] - prompt
        for at, rank in stops[:, :beams].nonzero().tolist():
            if not finished[at].is_closed:
                finished[at].add(candidates[at, rank], float(totals[at, rank]), count)
        totals, kept = (totals + stops * _OUT_OF_THE_RACE).topk(beams)
        for each, best in zip(finished, totals[:, 0].tolist()):
            each.close_if_unbeatable(best, count, reply.scorer.longest - prompt)
        if stops.all() or all(each.is_closed for each in finished):
            break
        rows = rows.gather(1, kept).flatten()
        reply.tokens = reply.tokens[rows]
        reply.cache.take_rows(rows)
        reply.append(chosen.gather(1, kept).flatten())
    found = [pair for each in finished for pair in each.best[: options.num_return_sequences]]
    # transformers takes a padding token of 0 for none here.
    padding = options.padding or next(iter(options.ends), 0)
    sequences = pad_sequence([tokens for _, tokens in found], batch_first=True, padding_value=padding)
    means = {"sequences_scores": torch.tensor([mean for mean, _ in found])} if options.output_scores else {}
    return {"sequences": sequences, **means, **histories}
