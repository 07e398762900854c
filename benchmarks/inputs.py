"""Turns the data into batches. Shapes are fixed, because the peers are fastest when compiled for one shape."""

import itertools
from dataclasses import dataclass

import torch
import transformers

from benchmarks import data

WORDS = 30_000
# The two forms of a calibration batch that `torchweld.optimize` takes: arguments or keywords.
Batch = tuple[torch.Tensor, ...] | dict[str, torch.Tensor]


def as_arguments(batch: Batch) -> tuple[tuple, dict]:
    return ((), batch) if isinstance(batch, dict) else (batch, {})


def joined(batches: list[Batch]) -> Batch:
    if isinstance(batches[0], dict):
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    return tuple(map(torch.cat, zip(*batches)))


class Inputs:
    def batches(self, split: data.Split, count: int) -> list[Batch]:
        """Each holds one sample."""
        raise NotImplementedError

    def example(self, batch: int = 1) -> Batch:
        """The input that is timed. Calibration never sees it."""
        return joined(self.batches("evaluation", batch))


@dataclass(frozen=True)
class Photographs(Inputs):
    size: int = 224
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def batches(self, split: data.Split, count: int) -> list[Batch]:
        mean, std = torch.tensor([self.mean, self.std])[..., None, None]
        return [(((crop - mean) / std)[None],) for crop in data.crops(split, count, self.size)]


@dataclass(frozen=True)
class Prose(Inputs):
    tokenizer: str
    length: int

    def batches(self, split: data.Split, count: int) -> list[Batch]:
        # About 32 tokens a sentence leaves a mix of padded and truncated passages.
        sentences = itertools.cycle(data.sentences(split))
        return self._encode([" ".join(itertools.islice(sentences, max(1, self.length // 32))) for _ in range(count)])

    def example(self, batch: int = 1) -> Batch:
        # No padding, so that nobody gains by skipping it.
        sentences = itertools.cycle(data.sentences("evaluation"))
        return joined(self._encode([" ".join(itertools.islice(sentences, self.length)) for _ in range(batch)]))

    def _encode(self, passages: list[str]) -> list[Batch]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.tokenizer)
        options = {"padding": "max_length", "truncation": True, "max_length": self.length, "return_tensors": "pt"}
        encodings = [tokenizer(passage, **options) for passage in passages]
        return [{name: encoding[name] for name in ("input_ids", "attention_mask")} for encoding in encodings]


@dataclass(frozen=True)
class Noise(Inputs):
    shape: tuple[int, ...]

    def batches(self, split: data.Split, count: int) -> list[Batch]:
        generator = torch.Generator().manual_seed(int(split == "evaluation"))
        return [(torch.randn(self.shape, generator=generator),) for _ in range(count)]


@dataclass(frozen=True)
class Words(Inputs):
    length: int

    def batches(self, split: data.Split, count: int) -> list[Batch]:
        generator = torch.Generator().manual_seed(int(split == "evaluation"))
        return [(torch.randint(WORDS, (1, self.length), generator=generator),) for _ in range(count)]


class Clicks(Inputs):
    """A sample is one request, with its candidates' dense features, and a bag of ids for each table."""

    CANDIDATES, FEATURES, TABLES, ROWS, BAG = 128, 13, 26, 50_000, 20

    def batches(self, split: data.Split, count: int) -> list[Batch]:
        generator = torch.Generator().manual_seed(int(split == "evaluation"))
        return [
            (
                torch.randn(self.CANDIDATES, self.FEATURES, generator=generator),
                torch.randint(self.ROWS, (self.CANDIDATES, self.TABLES, self.BAG), generator=generator),
            )
            for _ in range(count)
        ]
