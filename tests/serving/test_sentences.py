"""sentence-transformers' models are compiled whole, with their pooling or their head."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer

import torchweld
from tests.frontend.parity import assert_only_kernels_ran
from tests.passes.test_padding import skipping
from tests.serving import tiny

PAIRS = list(zip(tiny.SENTENCES, reversed(tiny.SENTENCES[:3] * 2)))


def folder_with(kind, factory):
    torch.manual_seed(0)
    tiny.bert(kind).save_pretrained(folder := factory.mktemp("model"))
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return SentenceTransformer(folder_with(hf.BertModel, tmp_path_factory), device="cpu", local_files_only=True).eval()


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    folder = folder_with(hf.BertForSequenceClassification, tmp_path_factory)
    return CrossEncoder(folder, device="cpu", local_files_only=True).eval()


def test_encode_skips_padding_unless_it_gives_the_tokens(embedder):
    fast = torchweld.optimize(embedder)
    np.testing.assert_allclose(fast.encode(tiny.SENTENCES, batch_size=3), embedder.encode(tiny.SENTENCES), atol=1e-4)
    assert all(skipping(fast))
    assert_only_kernels_ran(fast)
    assert [step.operators for step in torchweld.explain(fast).steps if step.engine == "python"] == [("encode",)]
    for value in (None, "token_embeddings"):
        mine, theirs = (each.encode(tiny.SENTENCES, output_value=value)[1] for each in (fast, embedder))
        mine, theirs = (each if value else each["token_embeddings"] for each in (mine, theirs))
        torch.testing.assert_close(mine, theirs, atol=1e-4, rtol=1e-4)
    features = embedder.preprocess(tiny.SENTENCES)
    assert fast(copy.copy(features)).keys() == embedder(features).keys()


def test_a_hook_sees_every_entry_and_copies_work(embedder):
    fast, seen = torchweld.optimize(embedder), []
    for each in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), torchweld.optimize(fast)):
        np.testing.assert_allclose(each.encode(tiny.SENTENCES), embedder.encode(tiny.SENTENCES), atol=1e-4)
        assert all(skipping(each))
    fast.register_forward_hook(lambda _, __, result: seen.extend(result))
    fast.encode(tiny.SENTENCES)
    assert "token_embeddings" in seen


@pytest.mark.parametrize(
    ("kind", "method", "texts"), [("embedder", "encode", tiny.SENTENCES), ("ranker", "predict", PAIRS)]
)
def test_calibration_and_a_strict_warmup_take_texts(kind, method, texts, request):
    model = request.getfixturevalue(kind)
    fast = torchweld.optimize(model, dtype=torch.int8, calibration=texts, max_error=0.02)
    assert "int8" in torchweld.recipe_of(fast).precisions.values() and torchweld.explain(fast).error <= 0.02
    torchweld.warmup(fast, texts, strict=True)
    for some in (texts[:1], texts[1:4], texts):
        np.testing.assert_allclose(getattr(fast, method)(some), getattr(model, method)(some), atol=0.1)
    assert any(skipping(fast))


@pytest.mark.parametrize("options", [{}, {"dtype": torch.int8, "calibration": tiny.SENTENCES}], ids=["fp32", "int8"])
def test_a_saved_embedder_takes_texts(embedder, options, tmp_path):
    fast, texts = torchweld.optimize(embedder, **options), [*tiny.SENTENCES, "", " ".join(tiny.SENTENCES * 40)]
    torchweld.save(fast, tmp_path / "model.weld")
    loaded = torchweld.load(tmp_path / "model.weld")
    more = {
        "prompt": "the ",
        "truncate_dim": 5,
        "normalize_embeddings": True,
        "convert_to_tensor": True,
        "batch_size": 1,
    }
    for inputs, keywords in ((texts, {}), (texts, more), (texts[0], {}), ([], {})):
        torch.testing.assert_close(
            loaded.encode(inputs, **keywords),
            fast.encode(inputs, **keywords),
            atol=1e-4,
            rtol=0,
            check_dtype=bool(inputs),
        )
    assert_only_kernels_ran(loaded)
    with pytest.raises(TypeError, match="input 1 is not a text"):
        loaded.encode(["a", None])


def test_a_saved_ranker_takes_pairs(ranker, tmp_path):
    torchweld.save(torchweld.optimize(ranker), tmp_path / "model.weld")
    loaded = pickle.loads(pickle.dumps(torchweld.load(tmp_path / "model.weld")))
    for inputs, keywords in (
        (PAIRS, {}),
        (PAIRS[0], {}),
        (PAIRS, {"activation_fn": torch.tanh, "apply_softmax": True}),
    ):
        torch.testing.assert_close(loaded.predict(inputs, **keywords), ranker.predict(inputs, **keywords))


def test_what_the_tokenizer_alone_would_get_wrong_is_not_saved(embedder, tmp_path):
    model = copy.deepcopy(embedder)
    model[0].processing_kwargs = {"text": {"max_length": 4}}
    (fast := torchweld.optimize(model)).encode(tiny.SENTENCES)
    with pytest.warns(UserWarning, match="tokens and not texts"):
        torchweld.save(fast, tmp_path / "model.weld")
    assert not hasattr(torchweld.load(tmp_path / "model.weld"), "encode")


def test_a_strict_model_that_pools_by_the_first_token_takes_any_prompt_and_can_be_saved(embedder, tmp_path):
    model = SentenceTransformer(
        modules=[embedder[0], type(embedder[1])(embedder.get_embedding_dimension(), "cls")],
        prompts={"a": "the "},
        default_prompt_name="a",
    ).eval()
    torchweld.warmup(fast := torchweld.optimize(model), tiny.SENTENCES, strict=True)
    torchweld.save(fast, tmp_path / "model.weld")
    for each, prompt in ((fast, "the the the "), (torchweld.load(tmp_path / "model.weld"), None)):
        np.testing.assert_allclose(*(side.encode(tiny.SENTENCES, prompt=prompt) for side in (each, model)), atol=1e-4)
    assert all(skipping(fast))
