"""A loaded model's `generate`. It takes transformers' arguments and gives its tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._plan.running import plain_torch
from ..._system import within_cores
from ..format.document import Generation
from ..format.records import Record
from .cache import Cache
from .inputs import Source
from .options import Options
from .reply import Criterion, Reply
from .scores import Processor, Scorer
from .search import beam_search, token_by_token
from .steps import Steps

_FIELDS = ("sequences", "sequences_scores", "scores", "logits", "cache", "past_key_values")


class Generate:
    def __init__(self, saved: Generation, steps: Steps, digest: bytes) -> None:
        self._saved, self._steps, self._digest = saved, steps, digest

    def __call__(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        logits_processor: Sequence[Processor] | None = None,
        stopping_criteria: Sequence[Criterion] | None = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        streamer: Any = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        **given: Any,
    ) -> Any:
        options = Options.of({**self._saved.options, **_settings_in(generation_config), **given})
        if streamer is not None and options.num_beams > 1:
            raise ValueError("beam search cannot stream: pass num_beams=1")
        cache = self._checked(past_key_values if cache is None else cache)
        with plain_torch(), within_cores():
            tokens = _tokens(input_ids if inputs is None else inputs, "input_ids")
            is_telling = not self._saved.has_encoder and options.pad_token_id not in options.ends
            padding = options.pad_token_id if is_telling else None
            tokens, mask, source = self._prompt(
                tokens, _mask_of(tokens, attention_mask, padding), decoder_input_ids, options
            )
            longest = options.longest(tokens.shape[1], self._saved.most_positions)
            if streamer is not None:
                streamer.put(tokens)
            copies = options.num_return_sequences if options.do_sample else options.num_beams
            tokens, mask = tokens.repeat_interleave(copies, 0), mask.repeat_interleave(copies, 0)
            source = source and Source(*(each.repeat_interleave(copies, 0) for each in source))
            if not cache.begins(tokens, mask, source):
                cache.clear()
            cache.contents = ()  # until the call has ended well
            scorer = Scorer(options, mask, longest, logits_processor or ())
            reply = Reply(self._steps, cache, tokens, source, scorer, stopping_criteria or ())
            found = beam_search(reply) if options.num_beams > 1 else token_by_token(reply, streamer)
            cache.note_contents(reply.tokens, F.pad(mask, (0, reply.tokens.shape[1] - mask.shape[1]), value=1), source)
        if streamer is not None:
            streamer.end()
        if not options.return_dict_in_generate:
            return found["sequences"]
        found |= {"cache": cache, "past_key_values": cache}
        return Record(found.items(), "GenerateOutput", [name for name in _FIELDS if name not in found])

    def _checked(self, cache: object) -> Cache:
        if cache is not None and not (isinstance(cache, Cache) and cache.digest == self._digest):
            raise TypeError(
                f"a loaded model takes only a cache that it made, not this {type(cache).__name__}: "
                "pass return_dict_in_generate=True, and give the result's cache to the next turn"
            )
        return cache or Cache(self._digest)

    def _prompt(
        self, tokens: Tensor, mask: Tensor, decoder_tokens: Tensor | None, options: Options
    ) -> tuple[Tensor, Tensor, Source | None]:
        """What the decoder starts from, and what the encoder reads."""
        if not self._saved.has_encoder:
            if decoder_tokens is not None:
                raise ValueError("decoder_input_ids is for a model with an encoder, which this one lacks")
            return tokens, mask, None
        start = options.bos_token_id if options.decoder_start_token_id is None else options.decoder_start_token_id
        if start is None:
            raise ValueError("a model with an encoder needs decoder_start_token_id")
        prompt = torch.full((len(tokens), 1), start)
        if decoder_tokens is not None:
            given = _tokens(decoder_tokens, "decoder_input_ids")
            prompt = given if (given[:, 0] == start).any() else torch.cat([prompt, given], 1)
        return prompt, torch.ones_like(prompt), Source(tokens, mask)


def _settings_in(config: Any) -> Mapping[str, Any]:
    """Of a transformers GenerationConfig."""
    settings = {} if config is None else config.to_diff_dict()
    return {name: value for name, value in settings.items() if not name.startswith(("_", "transformers_"))}


def _tokens(tokens: object, name: str) -> Tensor:
    if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int64, torch.int32) or not tokens.is_cpu:
        kind = f"one of {tokens.dtype} on {tokens.device}" if isinstance(tokens, Tensor) else type(tokens).__name__
        raise TypeError(f"{name} must be a CPU tensor of token ids, not {kind}")
    if tokens.dim() != 2 or not tokens.numel():
        raise ValueError(
            f"{name} must have the shape (batch, length) and at least one token, not {tuple(tokens.shape)}"
        )
    return tokens.long().contiguous()


def _mask_of(tokens: Tensor, mask: Tensor | None, padding: int | None) -> Tensor:
    if mask is None:
        return torch.ones_like(tokens) if padding is None else (tokens != padding).long()
    if mask.shape != tokens.shape:
        raise ValueError(f"attention_mask has the shape {tuple(mask.shape)}, and input_ids has {tuple(tokens.shape)}")
    return (mask != 0).long().contiguous()
