"""Search jobs on texts of mixed length, beside OpenVINO. All three sides go through the same client."""

import copy
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import nn

from benchmarks import data, tensors
from benchmarks.serving.measure import Row, milliseconds, timed
from torchweld import optimize

_ROUNDS = 5
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def _paragraphs(count: int, seed: int) -> list[str]:
    return random.Random(seed).sample(data.paragraphs(), count)


def _pairs(count: int, seed: int) -> list[tuple[str, str]]:
    return list(zip(random.Random(seed).choices(data.sentences("calibration"), k=count), _paragraphs(count, seed)))


class _Positional(nn.Module):
    def __init__(self, model: nn.Module, result: str) -> None:
        super().__init__()
        self.model, self.result = model, result

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(_INPUTS, inputs)))[self.result]


def _on_openvino(client: Any, example: list[Any], result: str) -> Any:
    """A copy whose transformer runs on OpenVINO with dynamic shapes, as under the client's own OpenVINO backend."""
    import openvino

    client = copy.deepcopy(client)
    inner, features = client[0].model, client.preprocess(example)
    given = tuple(features[name] for name in _INPUTS)
    converted = openvino.convert_model(_Positional(inner, result).eval(), example_input=given, input=[[-1, -1]] * 3)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(converted, "CPU", settings).create_infer_request()

    def forward(**kwargs: Any) -> dict[str, torch.Tensor]:
        return {
            result: torch.from_numpy(request.infer([kwargs[name].numpy() for name in _INPUTS], share_inputs=True)[0])
        }

    inner.forward = forward
    return client


def _padding_share(model: Any, job: Callable[[], object]) -> float:
    masks: list[torch.Tensor] = []
    with model.register_forward_pre_hook(lambda _, args: masks.append(args[0]["attention_mask"].flatten())):
        job()
    return 1 - torch.cat(masks).float().mean().item()


def _race(title: str, sides: list[Any], texts: Callable[[int, int], list], run: Callable[..., torch.Tensor]) -> Row:
    """Each round has other texts, so its shapes are new."""
    answers = [run(side, texts(40, 0)) for side in sides]
    for name, answer in zip(("torchweld", "OpenVINO"), answers[1:]):
        tensors.require_right(f"{title} on {name}", [answer], answers[:1])
    jobs = [texts(256, seed + 1) for seed in range(_ROUNDS)]
    rounds = [[timed(partial(run, side, job)) for side in sides] for job in jobs]
    eager, ours, theirs = map(statistics.median, zip(*rounds))
    lead = statistics.median(peer / own for _, own, peer in rounds)
    padding = _padding_share(sides[0], partial(run, sides[0], jobs[0]))
    notes = f"OpenVINO {milliseconds(theirs)}, {lead:.2f} times its speed. Padding: {padding:.0%}"
    return Row(title, milliseconds(eager), milliseconds(ours), notes)


def _encode(model: SentenceTransformer, texts: list[str]) -> torch.Tensor:
    return model.encode(texts, convert_to_tensor=True)


def _predict(model: CrossEncoder, pairs: list[tuple[str, str]]) -> torch.Tensor:
    return model.predict(pairs, convert_to_tensor=True)


def _predict_by_query(model: CrossEncoder, pairs: list[tuple[str, str]]) -> torch.Tensor:
    """As a search service does, with one call for each query's 32 candidates."""
    groups = [pairs[start : start + 32] for start in range(0, len(pairs), 32)]
    return torch.cat([_predict(model, [(group[0][0], text) for _, text in group]) for group in groups])


def search() -> Iterator[Row]:
    embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
    sides = [embedder, optimize(embedder), _on_openvino(embedder, _paragraphs(4, 0), "last_hidden_state")]
    yield _race("`encode`, 256 paragraphs", sides, _paragraphs, _encode)
    ranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu").eval()
    sides = [ranker, optimize(ranker), _on_openvino(ranker, _pairs(4, 0), "logits")]
    yield _race("`predict`, 256 pairs at once", sides, _pairs, _predict)
    yield _race("`predict`, 8 queries of 32 candidates", sides, _pairs, _predict_by_query)
