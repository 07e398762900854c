"""Libraries that call a model take the optimized one as it is."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers as hf
from PIL import Image

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same
from tests.serving import tiny


def _assert_same_predictions(task, model, inputs, **parts):
    fast = torchweld.optimize(model)
    for batch_size in (1, 2):
        actual, expected = (
            hf.pipeline(task, each, device="cpu", **parts)(inputs, batch_size=batch_size) for each in (fast, model)
        )
        for got, wanted in zip(actual, expected, strict=True):
            got, wanted = ([each] if isinstance(each, dict) else each for each in (got, wanted))
            assert got == [item | {"score": pytest.approx(item["score"], abs=1e-4)} for item in wanted]
    assert_only_kernels_ran(fast)
    assert torchweld.explain(fast).captures <= 2


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ("text-classification", hf.BertForSequenceClassification),
        ("token-classification", hf.BertForTokenClassification),
    ],
)
def test_text_pipeline(task, kind):
    _assert_same_predictions(task, tiny.bert(kind), tiny.SENTENCES, tokenizer=tiny.tokenizer())


def test_image_pipeline():
    images = [Image.fromarray(torch.randint(256, (20, 30, 3), dtype=torch.uint8).numpy()) for _ in range(3)]
    processor = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    _assert_same_predictions("image-classification", tiny.vit(), images, image_processor=processor)


def _assert_same_generation(fast, model, tokens=6, **options):
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "output_logits": True}
    actual, expected = (each.generate(**options, return_dict_in_generate=True) for each in (fast, model))
    assert_same((actual.sequences, actual.logits), (expected.sequences, expected.logits))


def _left_padded(batch, length):
    return {name: tensor.flip(1) for name, tensor in tiny.tokens(batch, length).items()}


def test_generate_is_two_captures_for_any_prompt_and_any_search():
    model = tiny.gpt2()
    fast = torchweld.optimize(model)
    _assert_same_generation(fast, model, tokens=20, **_left_padded(2, 6))
    _assert_same_generation(fast, model, **_left_padded(3, 9))
    _assert_same_generation(fast, model, num_beams=3, **_left_padded(2, 5))
    assert_only_kernels_ran(fast)
    report = torchweld.explain(fast)
    assert report.captures == 2
    assert [step.operators for step in report.steps if step.engine == "python"] == [("generate",)]
    assert report.native_share == pytest.approx(1) and "outside the compiler" in report.table()


def test_whisper_generates_with_its_encoder_and_its_decoder_on_kernels():
    model = tiny.whisper()
    fast = torchweld.optimize(model)
    for batch in (2, 1):
        _assert_same_generation(fast, model, input_features=torch.randn(batch, 8, 40))
    assert_only_kernels_ran(fast)
    modules = {step.module for step in torchweld.explain(fast).steps}
    assert {"model.encoder.conv1", "proj_out"} <= modules


def test_generate_keeps_its_signature_and_follows_copies():
    model = tiny.gpt2()
    fast = torchweld.optimize(model)
    assert inspect.signature(fast.generate) == inspect.signature(model.generate)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), torchweld.optimize(fast)):
        assert twin.generate.__self__ is twin
