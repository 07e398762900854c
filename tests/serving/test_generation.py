"""`generate` gives eager's tokens, while the cache is written in place and stays a transformers cache."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers as hf

import torchweld
from tests.frontend.parity import assert_kernels_ran, reasons
from tests.serving.generators import MODELS, prompt
from tests.support import last_call
from tests.support.precision import error
from torchweld._frontend.decoding import room


def pair_of(name, **options):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    return torchweld.optimize(model, **options), model


@pytest.fixture(scope="module")
def llama():
    return pair_of("llama")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def blocks(monkeypatch):
    """The shape of each block that a cache has been copied into."""
    seen, block_for = [], room._block_for
    monkeypatch.setattr(room, "_block_for", lambda shape, dtype: seen.append(shape) or block_for(shape, dtype))
    return seen


def assert_same_cache(mine, theirs):
    assert type(mine) is type(theirs) and mine.get_seq_length() == theirs.get_seq_length()
    for own, other in zip(mine, theirs, strict=True):
        torch.testing.assert_close(own, other, atol=1e-4, rtol=1e-3)


def assert_same_generation(fast, model, inputs, count=12, caches=(None, None), **options):
    results = []
    for each, cache in zip((fast, model), caches):
        torch.manual_seed(1)
        options |= {} if cache is None else {"cache": cache}
        wanted = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": count}
        results.append(each.generate(**inputs, max_new_tokens=count, **wanted, **options))
    mine, theirs = results
    assert torch.equal(mine.sequences, theirs.sequences)
    torch.testing.assert_close(mine.logits, theirs.logits, atol=1e-3, rtol=1e-3)
    return results


def assert_appended_in_one_native_call(fast):
    assert last_call.native_runs(fast) == 1 and reasons(fast) == []
    assert any(variant.appender for each in fast.forward.compiled() for variant in each.variants)


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture(name, blocks):
    fast, model = pair_of(name)
    for batch, length in ((1, 4), (1, 9), (3, 7)):
        inputs = (
            {"input_features": torch.randn(batch, 8, 40)} if name == "whisper" else prompt(batch, length, batch - 1)
        )
        blocks.clear()
        mine, theirs = assert_same_generation(fast, model, inputs, 16)
        assert 0 < len(blocks) <= 6  # and not one for each token
        if name != "whisper":
            assert_same_cache(mine.cache, theirs.cache)
    assert_appended_in_one_native_call(fast)


def test_suppressing_tokens_does_not_search_the_vocabulary_at_each_step(llama, monkeypatch):
    options = {
        "suppress_tokens": [-1, 99, *range(20)],
        "begin_suppress_tokens": [*range(20, 45)],
        "output_scores": True,
    }
    mine, theirs = assert_same_generation(*llama, prompt(), **options)
    assert torch.equal(torch.stack(mine.scores).isinf(), torch.stack(theirs.scores).isinf())
    searched, isin = [], torch.isin
    monkeypatch.setattr(torch, "isin", lambda *args: searched.append(args[0].numel()) or isin(*args))
    pickle.loads(pickle.dumps(llama[0])).generate(
        **prompt(), max_new_tokens=5, suppress_tokens=[3], begin_suppress_tokens=[4]
    )
    assert searched.count(50) == 1


def test_a_long_reply_outgrows_its_block(llama, blocks):
    assert_same_generation(*llama, prompt(length=200), 3)
    blocks.clear()
    assert_same_generation(*llama, prompt(length=200), 70)
    assert [shape[3] for shape in blocks] == [200, 257]


def test_several_turns_on_one_cache_and_a_crop(llama):
    caches, inputs = [hf.DynamicCache(config=llama[1].config) for _ in range(2)], prompt()
    for turn in range(4):
        mine, _ = assert_same_generation(*llama, inputs, 6, caches)
        ids = mine.sequences
        if turn == 2:
            ids = ids[:, :-3]
            for cache in caches:
                cache.crop(-3)
        assert_same_cache(*caches)
        ids = torch.cat([ids, prompt(length=3 + turn)["input_ids"]], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert_appended_in_one_native_call(llama[0])


class _Banning(hf.LogitsProcessor):
    def __call__(self, ids, scores):
        return scores.scatter(1, ids[:, -2:], -torch.inf)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "top_k": 10, "temperature": 0.8},
        {"repetition_penalty": 1.5, "logits_processor": [_Banning()]},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_kind_of_search(llama, options):
    inputs = {name: value.repeat(1, 2) for name, value in prompt().items()}
    for _ in range(2):
        assert_same_generation(*llama, inputs, **options)
    assert_kernels_ran(llama[0])


def test_the_static_cache():
    fast, model = pair_of("llama")
    for length in (5, 8):
        assert_same_generation(fast, model, prompt(2, length, 1), cache_implementation="static")
    assert last_call.native_runs(fast)


def test_a_streamer_gets_each_token(llama):
    class Streamer(list):
        put, end = list.append, lambda self: None

    ids = llama[0].generate(**prompt(), max_new_tokens=8, streamer=(streamer := Streamer()))
    assert torch.equal(torch.cat([each.flatten() for each in streamer]), ids[0]) and len(streamer) == 9


class _Steps:
    """Feeds the same tokens to both models, each on its own cache."""

    def __init__(self, fast, model):
        self.models, self.caches = (fast, model), [hf.DynamicCache(config=model.config) for _ in range(2)]
        for length in (5, 1, 1, 1):
            self.feed(length)

    def feed(self, length=1):
        ids = torch.randint(3, 50, (2, length))
        mine, theirs = (each(input_ids=ids, cache=cache).logits for each, cache in zip(self.models, self.caches))
        torch.testing.assert_close(mine, theirs, atol=1e-3, rtol=1e-3)
        assert_same_cache(*self.caches)


def test_tensors_that_the_user_keeps_never_change(llama):
    steps = _Steps(*llama)
    kept = steps.caches[0].layers[0].keys
    before = kept.clone()
    for cache in steps.caches:
        cache.crop(-2)
    steps.feed(), steps.feed()
    assert torch.equal(kept, before)
    kept = steps.caches[0].layers[1].values[..., :2, :]
    before = kept.clone()
    steps.feed()
    steps.caches[0].layers[1].values.zero_()
    assert torch.equal(kept, before)


CHANGES = {
    "in place": lambda cache: cache.layers[0].keys.mul_(2),
    "replaced": lambda cache: setattr(cache.layers[1], "values", cache.layers[1].values * 2),
    "through data": lambda cache: setattr(cache.layers[1].keys, "data", cache.layers[1].keys * 2),
    "swapped": lambda cache: cache.layers.reverse(),
    "reordered": lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
    "cropped": lambda cache: cache.crop(-1),
    "reset": lambda cache: cache.reset(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_cache_is_seen(llama, change):
    steps = _Steps(*llama)
    for cache in steps.caches:
        CHANGES[change](cache)
    for _ in range(3):
        steps.feed()
    assert_appended_in_one_native_call(llama[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_goes_its_own_way(llama, duplicate):
    steps = _Steps(*llama)
    originals, steps.caches = steps.caches, list(map(duplicate, steps.caches))
    steps.feed(), steps.feed()
    steps.caches = originals
    steps.feed()


def test_new_weights_and_settings_show_in_the_next_token():
    fast, model = pair_of("llama")
    steps = _Steps(fast, model)
    model.model.layers[1].mlp.up_proj.weight.data.mul_(3)
    steps.feed()
    for each in (fast, model):
        each.model.layers[0].self_attn.scaling = 2.0
    for _ in range(3):
        steps.feed()
    assert_appended_in_one_native_call(fast)


def test_a_refused_token_leaves_the_cache_whole():
    fast, model = pair_of("llama")
    steps = _Steps(fast, model)
    with pytest.raises(IndexError):
        fast(input_ids=torch.full((2, 1), 99), cache=steps.caches[0])
    assert_same_cache(*steps.caches)
    steps.feed()


def test_a_cache_is_freed_with_its_block(llama):
    steps = _Steps(*llama)
    cache = steps.caches[0]
    held = weakref.ref(cache), weakref.ref(cache.layers[0].keys.untyped_storage())
    del steps, cache
    gc.collect()
    assert [each() for each in held] == [None, None]


def test_a_reset_frees_the_block(llama, monkeypatch):
    made, block_for = [], room._block_for
    monkeypatch.setattr(room, "_block_for", lambda *args: made.append(block_for(*args)) or made[-1])
    steps = _Steps(*llama)
    held = weakref.ref(made.pop())
    assert held() is not None
    steps.caches[0].reset()
    assert held() is None


def test_a_pickle_holds_each_tensor_once(llama):
    cache = _Steps(*llama).caches[0]
    room_for_all = sum(
        each.nbytes // each.shape[2] * 256 for layer in cache.layers for each in (layer.keys, layer.values)
    )
    assert len(pickle.dumps(cache)) < 1.1 * room_for_all


def test_to_autograd_each_cached_tensor_is_its_own(llama):
    layer, weight = _Steps(*llama).caches[0].layers[0], torch.ones(8, requires_grad=True)
    layer.keys.detach_()
    with torch.enable_grad():
        total = (layer.keys * weight).sum()
        layer.values.mul_(weight)
        total.backward()
    torch.testing.assert_close(weight.grad, layer.keys.sum((0, 1, 2)))


def test_warmup_leaves_an_examples_cache_as_it_was():
    fast, model = pair_of("llama")
    inputs = prompt(2, 9, 2)
    cache = model(**{name: value[:, :5] for name, value in inputs.items()}).cache
    torchweld.warmup(fast, [{**inputs, "cache": cache, "max_new_tokens": 4}], strict=True)
    assert cache.get_seq_length() == 5
    assert_same_generation(fast, model, inputs, 6, [cache, copy.deepcopy(cache)])


def test_inference_mode():
    fast, model = pair_of("llama")
    with torch.inference_mode():
        steps = _Steps(fast, model)
        steps.feed()
    assert_appended_in_one_native_call(fast)
    steps.feed(), steps.feed()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_one_warmup_prepares_for_every_prompt(name):
    fast, model = pair_of(name)
    torchweld.warmup(fast, [{**prompt(), "max_new_tokens": 1}], strict=True)
    for length in (1, 2, 3, 17, 40):
        options = {**prompt(length=length), "max_new_tokens": 6}
        assert torch.equal(fast.generate(**options), model.generate(**options))


@pytest.mark.filterwarnings("ignore::torchweld.AccuracyWarning")
@pytest.mark.parametrize("dtype", [torch.int8, torch.int4], ids=str)
def test_a_bf16_model_in_low_precision_decodes_as_it_reads_a_prompt(dtype):
    torch.manual_seed(0)
    fast = torchweld.optimize(MODELS["llama"]().bfloat16().eval(), dtype=dtype)
    reply = fast.generate(**prompt(), max_new_tokens=8, return_dict_in_generate=True, output_logits=True)
    assert_appended_in_one_native_call(fast)
    whole = fast(input_ids=reply.sequences[:, :-1], use_cache=False).logits[0, -8:]
    assert error(torch.cat(reply.logits), whole) < 0.05
