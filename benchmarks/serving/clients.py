"""Whole calls of the libraries that people use, on eager's model and on the optimized one."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch import nn

from benchmarks import data, tensors
from benchmarks.metrics import WrongAnswer
from benchmarks.serving.measure import ModelClock, Row, milliseconds, timed
from torchweld import explain, optimize

_TOKENS = 24

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _compare(
    name: str, model: nn.Module, fast: nn.Module, client: Callable[[nn.Module, Any], Any], jobs: Sequence[Any]
) -> Row:
    """Each job runs once, so its shapes are new unless an earlier job had them. The client's answers are tensors."""
    clock, captures = ModelClock(fast), explain(fast).captures
    answers: dict[nn.Module, list[torch.Tensor]] = {model: [], fast: []}

    def call(each: nn.Module, job: Any) -> None:
        answers[each].append(client(each, job).flatten())

    pairs = [(timed(partial(call, model, job)), clock.run(partial(call, fast, job))) for job in jobs]
    eager, ours = (statistics.mean(times) for times in zip(*pairs))
    if answers[model][0].is_floating_point():
        agreement = f"error {tensors.require_right(name, answers[fast], answers[model]):.0e}"
    elif all(map(torch.equal, answers[fast], answers[model])):
        agreement = "same tokens"
    else:
        raise WrongAnswer(f"{name} gave other tokens than eager")
    notes = f"{eager / ours:.2f} times as fast, {clock.share:.0%} in kernels, {agreement}"
    late = explain(fast).captures - captures
    return Row(name, milliseconds(eager), milliseconds(ours), notes + f", {late} captures while timed" * bool(late))


def _sentences(count: int) -> list[str]:
    return list(itertools.islice(itertools.cycle(data.sentences("evaluation") + data.sentences("calibration")), count))


def encode() -> Iterator[Row]:
    def client(each: Any, texts: list[str]) -> torch.Tensor:
        return each.encode(texts, convert_to_tensor=True)

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
    fast = optimize(model)
    for each in (model, fast):
        client(each, _sentences(33))
    # A pass takes seconds, in which a shared machine drifts. Several turns even that out.
    for passes, count in (("first pass", 1), ("next four passes", 4)):
        yield _compare(f"`encode`, MiniLM, 1,000 sentences, {passes}", model, fast, client, [_sentences(1000)] * count)


def _classify(pipelines: dict[nn.Module, Any], each: nn.Module, item: Any) -> torch.Tensor:
    return torch.tensor([float(found["score"]) for found in pipelines[each](item)])


def pipelines() -> Iterator[Row]:
    """The text models' heads are untrained, which costs the same. Most lengths are new in the first pass."""
    crops = (data.crops("evaluation", 7, 224) * 255).byte().permute(0, 2, 3, 1)
    images = [data.Image.fromarray(crop.numpy()) for crop in crops]
    for task, title, name, items in (
        ("text-classification", "DistilBERT", "distilbert/distilbert-base-uncased", _sentences(21)),
        ("token-classification", "BERT", "google-bert/bert-base-uncased", _sentences(21)),
        ("image-classification", "ResNet-50", "microsoft/resnet-50", images),
    ):
        torch.manual_seed(0)
        eager = transformers.pipeline(task, name, device="cpu")
        fast = optimize(eager.model)
        ours = transformers.pipeline(
            task, fast, tokenizer=eager.tokenizer, image_processor=eager.image_processor, device="cpu"
        )
        client = partial(_classify, {eager.model: eager, fast: ours})
        for each in (eager.model, fast):
            client(each, items[0])
        for shapes in ("first pass", "second pass"):
            yield _compare(f"`pipeline`, {task}, {title}, {shapes}", eager.model, fast, client, items[1:])


def _generate(each: Any, job: dict[str, Any], tokens: int = _TOKENS) -> torch.Tensor:
    return each.generate(**job, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)


def _generations(name: str, model: nn.Module, fast: nn.Module, job: dict[str, Any]) -> Iterator[Row]:
    for each in (model, fast):
        _generate(each, job, tokens=2)
    for shapes in ("new", "known"):
        yield _compare(f"`generate`, {name}, {_TOKENS} tokens, {shapes} shapes", model, fast, _generate, [job])


def gpt2() -> Iterator[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    fast = optimize(model)
    for name, prompts, beams in (("greedy", 1, 1), ("3 beams", 1, 3), ("left-padded batch of 4", 4, 1)):
        job = {**tokenizer(_sentences(prompts), padding=True, return_tensors="pt"), "num_beams": beams}
        yield from _generations(f"GPT-2, {name}", model, fast, job)


def whisper() -> Iterator[Row]:
    """On a rising tone. The work does not depend on what is heard."""
    seconds = torch.arange(5 * 16000) / 16000
    extract = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-base")
    features = extract(torch.sin(600 * seconds**2).numpy(), sampling_rate=16000, return_tensors="pt")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-base").eval()
    yield from _generations("Whisper-base", model, optimize(model), {**features, "language": "en"})
