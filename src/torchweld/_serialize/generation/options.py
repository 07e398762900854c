"""The options of `generate` that a loaded model takes. Their names, meanings and defaults are transformers'."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# These change nothing here, or nothing at this value.
_IGNORED = {"use_cache", "cache_implementation", "compile_config", "disable_compile", "tokenizer"}
_NEUTRAL = {
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty", "num_beam_groups"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "remove_invalid_values", "synced_gpus"), False),
}
_NEW_TOKENS = 20


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    max_time: float | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = 50
    top_p: float = 1.0
    min_p: float = 0.0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    num_return_sequences: int = 1
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | Sequence[int] | None = None
    renormalize_logits: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | Sequence[int] | None = None
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None
    return_dict_in_generate: bool = False
    output_scores: bool = False
    output_logits: bool = False

    @staticmethod
    def of(given: Mapping[str, Any]) -> Options:
        """Raises ValueError for an option that would be ignored, or a value that makes no sense."""
        names = {field.name for field in dataclasses.fields(Options)}
        for name in given.keys() - names - _IGNORED:
            if given[name] is not None and given[name] != _NEUTRAL.get(name):
                raise ValueError(
                    f"a loaded model's generate does not take {name}. Pass {name}=None, use logits_processor= or "
                    "stopping_criteria= for it, or call torchweld.optimize on the original"
                )
        values = {name: given[name] for name in given.keys() & names if given[name] is not None or name == "top_k"}
        values.update((name, each.tolist()) for name, each in list(values.items()) if torch.is_tensor(each))
        options = Options(**values)
        options._check()
        return options

    def _check(self) -> None:
        samples, beams = self.do_sample, self.num_beams
        mistakes = {
            "max_new_tokens must be at least 1": self.max_new_tokens is not None and self.max_new_tokens < 1,
            "temperature must be above 0: for the likeliest token, pass do_sample=False": samples
            and not self.temperature > 0,
            "top_k must not be negative": samples and (self.top_k or 0) < 0,
            "top_p and min_p must be from 0 to 1": samples and not (0 <= self.top_p <= 1 and 0 <= self.min_p <= 1),
            "early_stopping must be True, False or 'never'": self.early_stopping not in (True, False, "never"),
            "no_repeat_ngram_size must not be negative": self.no_repeat_ngram_size < 0,
            "bad_words_ids must be lists of tokens": not all(isinstance(x, Sequence) and x for x in self.bad_words_ids),
            "repetition_penalty must be above 0": not self.repetition_penalty > 0,
            "num_beams and num_return_sequences must be at least 1": min(beams, self.num_return_sequences) < 1,
            "a loaded model does not sample in beam search: pass num_beams=1 or do_sample=False": samples and beams > 1,
            "without sampling, num_return_sequences can be at most num_beams": not samples
            and self.num_return_sequences > beams,
        }
        for message, made in mistakes.items():
            if made:
                raise ValueError(message)

    @property
    def ends(self) -> list[int]:
        return listed(self.eos_token_id)

    @property
    def padding(self) -> int:
        return next(iter(listed(self.pad_token_id) + self.ends), 0)

    def longest(self, prompt: int, most_positions: int | None) -> int:
        """The length at which a sequence stops, with its prompt."""
        if self.max_new_tokens is not None:
            return prompt + self.max_new_tokens
        longest = self.max_length or min(prompt + _NEW_TOKENS, most_positions or prompt + _NEW_TOKENS)
        if longest <= prompt:
            raise ValueError(f"the prompt has {prompt} tokens, and max_length is {longest}: pass max_new_tokens")
        return longest

    def shortest(self, prompt: int) -> int:
        return self.min_length if self.min_new_tokens is None else prompt + self.min_new_tokens


def listed(tokens: int | Sequence[int] | None) -> list[int]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, Sequence) else [tokens]
