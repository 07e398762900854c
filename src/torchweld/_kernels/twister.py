"""Coin flips from the Mersenne Twister, the same as torch draws one by one, but a vector at a time."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .._codegen.control import blocks, lanes, loop, spans, when
from .._codegen.memory import Pointer, Span, Variable, stack_array
from .._codegen.values import Value, shuffle, where

WORDS = 624  # of the state
_LAG = 397
_SIGN = 1 << 31
FRACTION_BITS = 53  # of a pair of words, which make a double from 0 to 1


def _down(word: Value, bits: int) -> Value:
    return (word >> bits) & ((1 << (32 - bits)) - 1)


def _tempered(word: Value) -> Value:
    word ^= _down(word, 11)
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ _down(word, 18)


@dataclass(frozen=True)
class Twister:
    """A flip is true if its fraction's bits are below `bound`. After the state's words comes how many are used up."""

    signature = (torch.int64, torch.bool, int, int)

    def emit(self, state: Pointer, flips: Pointer, count: Value, bound: Value) -> None:
        words, width = stack_array(torch.int32, 2 * WORDS + 2 * lanes()), lanes()
        high_bound, low_bound = (bound >> 32).to(torch.int32), bound.to(torch.int32) ^ _SIGN
        with loop(0, WORDS, width) as at:
            words[Span(at, width)] = state[Span(at, width)]
        used = Variable(state[WORDS])
        with blocks(0, count, WORDS // 2) as (first, run):
            with loop(0, WORDS, width) as at:
                joined = (words[Span(at, width)] & _SIGN) | (words[Span(at + 1, width)] & (_SIGN - 1))
                twisted = _down(joined, 1) ^ where((joined & 1).ne(0), joined * 0 + 0x9908B0DF, 0)
                words[Span(at + WORDS, width)] = words[Span(at + _LAG, width)] ^ twisted
            for span in spans(0, run):
                pairs = [_tempered(words[Span(used.value + 2 * span.start + half, width)]) for half in (0, width)]
                high, low = (shuffle(pairs[0], pairs[1], range(side, 2 * width, 2)) for side in (0, 1))
                high &= (1 << (FRACTION_BITS - 32)) - 1
                (flips + first)[span] = (high < high_bound) | (high.eq(high_bound) & ((low ^ _SIGN) < low_bound))
            used.value += 2 * run
            with when(used.value > WORDS):
                used.value -= WORDS
                with loop(0, WORDS, width) as at:
                    words[Span(at, width)] = words[Span(at + WORDS, width)]
        with loop(0, WORDS, width) as at:
            state[Span(at, width)] = words[Span(at, width)].to(torch.int64) & 0xFFFFFFFF
        state[WORDS] = used.value
