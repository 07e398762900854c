"""A loaded model generates what transformers does, without it."""

import copy
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hf

import torchweld
from tests.frontend.parity import reasons
from tests.serialize.forging import forge, parts_of
from tests.serving.generators import MODELS, SIZES, prompt
from torchweld._frontend.decoding import room
from torchweld._serialize import loading

DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def eager(name):
    torch.manual_seed(0)
    return MODELS[name]().eval()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    torchweld.save(torchweld.optimize(eager("llama")), path := tmp_path_factory.mktemp("llama") / "llama.weld")
    return path


@pytest.fixture(scope="module")
def llama(file):
    return torchweld.load(file), eager("llama")


def assert_same(loaded, model, inputs, **options):
    results = []
    for each in (loaded, model):
        torch.manual_seed(1)
        results.append(each.generate(**inputs, **{"max_new_tokens": 12} | DETAILS | options))
    mine, theirs = results
    assert mine.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(mine.logits, theirs.logits, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(mine.scores, theirs.scores, atol=2e-3, rtol=2e-3)
    return results


@pytest.mark.parametrize("name", ["mixtral", "gemma3", "t5"])
def test_each_architecture_at_sizes_that_it_never_saw(name, path, monkeypatch):
    model, blocks, block_for = eager(name), [], room._block_for
    torchweld.save(torchweld.optimize(model), path)
    loaded = torchweld.load(path)
    monkeypatch.setattr(room, "_block_for", lambda shape, dtype: blocks.append(shape) or block_for(shape, dtype))
    for batch, length in ((1, 1), (1, 2), (1, 5), (1, 6), (3, 7), (2, 23)):
        blocks.clear()
        assert_same(loaded, model, prompt(batch, length, batch - 1), max_new_tokens=16, min_new_tokens=16)
        assert 0 < len(blocks) <= 8  # and not one for each token
    assert reasons(loaded) == []
    assert_same(loaded, model, prompt(2, 7, 2), num_beams=2)
    on_the_right = {name: each.flip(1) for name, each in prompt(2, 6, 3).items()}
    assert_same(loaded, model, on_the_right)
    assert_same(loaded, model, {"input_ids": prompt(2, 6, 3)["input_ids"]})


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 1.7, "top_k": 9, "top_p": 0.8, "num_return_sequences": 2},
        {"do_sample": True, "top_k": None, "min_p": 0.1, "renormalize_logits": True},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(3, 12)), "pad_token_id": 2},
        {"eos_token_id": list(range(3, 30)), "min_new_tokens": 4},
        {"suppress_tokens": [*range(20)], "begin_suppress_tokens": [*range(20, 40)], "forced_eos_token_id": 47},
        {"bad_words_ids": [[each] for each in range(3, 20)] + [[a, a + 1] for a in range(20, 49)]},
        {"max_new_tokens": None},
        {"max_new_tokens": None, "max_length": 11},
        {"logits_processor": hf.LogitsProcessorList([hf.SequenceBiasLogitsProcessor([[[5], 3.0]])])},
        {"stopping_criteria": hf.StoppingCriteriaList([lambda tokens, _: tokens[:, -1] < 15])},
        {"generation_config": hf.GenerationConfig(do_sample=True, top_k=3)},
        {"num_beams": 3},
        {"num_beams": 3, "eos_token_id": [4, 9, 17, 30], "num_return_sequences": 2, "length_penalty": 0.6},
        {"num_beams": 2, "eos_token_id": [*range(3, 12)], "early_stopping": True, "repetition_penalty": 1.2},
        {"num_beams": 2, "eos_token_id": [*range(3, 12)], "early_stopping": "never", "pad_token_id": 2},
    ],
    ids=lambda options: " ".join(options),
)
def test_options(llama, options):
    mine, theirs = assert_same(*llama, prompt(3, 7, 3), **options)
    if "num_beams" in options:
        torch.testing.assert_close(mine.sequences_scores, theirs.sequences_scores)


def test_a_long_prompt_is_fed_in_pieces_and_a_mask_is_inferred(llama):
    assert_same(*llama, {"inputs": prompt(2, 1100, 600)["input_ids"]}, max_new_tokens=3)


def test_a_streamer_gets_the_prompt_and_each_token(llama):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.zeros(0))

    for each, streamer in zip(llama, streamers := [Streamer(), Streamer()]):
        each.generate(**prompt(), max_new_tokens=5, streamer=streamer)
    assert [each.tolist() for each in streamers[0]] == [each.tolist() for each in streamers[1]]


def test_a_cache_spares_the_earlier_turns_and_never_stands_for_other_tokens(llama, monkeypatch):
    loaded, model = llama
    first = loaded.generate(**prompt(), max_new_tokens=6, return_dict_in_generate=True)
    longer = torch.cat([first.sequences, prompt(length=4)["input_ids"]], 1)
    fed, find = [], type(loaded.forward.steps).find
    monkeypatch.setattr(
        type(loaded.forward.steps), "find", lambda *args: fed.append(args[1]["tokens"].shape[1]) or find(*args)
    )
    copies = [each(first.cache) for each in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)))]
    for cache, tokens, count in (
        *((each, longer, 5) for each in (first.cache, *copies)),
        (first.cache, longer.flip(1), 15),
    ):
        fed.clear()
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "max_new_tokens": 6}
        assert torch.equal(loaded.generate(**inputs, past_key_values=cache), model.generate(**inputs))
        assert fed[0] == count


def test_threads_share_a_model(file):
    loaded, model = torchweld.load(file), eager("llama")
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda length: loaded.generate(**prompt(length=length)), range(2, 8)))
    assert all(torch.equal(each, model.generate(**prompt(length=at + 2))) for at, each in enumerate(found))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt_lookup_num_tokens": 3}, "does not take prompt_lookup_num_tokens"),
        ({"max_new_token": 3}, "does not take max_new_token"),
        ({"do_sample": True, "temperature": 0}, "temperature must be above 0"),
        ({"bad_words_ids": [5]}, "must be lists of tokens"),
        ({"max_length": 5}, "the prompt has 5 tokens"),
        ({"input_ids": [[1, 2]]}, "tensor of token ids, not list"),
        ({"input_ids": torch.ones(3).long()}, r"shape \(batch, length\)"),
        ({"attention_mask": torch.ones(1, 4)}, "attention_mask has the shape"),
        ({"input_ids": torch.full((1, 5), 50)}, "index out of range"),
        ({"past_key_values": hf.DynamicCache()}, "only a cache that it made"),
    ],
)
def test_bad_input(llama, change, cause):
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        llama[0].generate(**prompt() | change)


def test_it_needs_no_transformers_and_no_kernels(file, monkeypatch):
    expected = eager("llama").generate(torch.tensor([[5, 6, 7]]))
    code = "import sys; sys.modules['transformers'] = None; import torch, torchweld\n"
    code += "print(torchweld.load(sys.argv[1]).generate(torch.tensor([[5, 6, 7]])).tolist())"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code, file], timeout=300)) == expected.tolist()
    monkeypatch.setattr(loading, "isa_or_warn", lambda: None)
    assert torch.equal(torchweld.load(file).generate(torch.tensor([[5, 6, 7]])), expected)


@pytest.mark.filterwarnings("ignore::torchweld.AccuracyWarning")
def test_int4_from_a_bf16_checkpoint_after_a_strict_warmup(path):
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=True)).bfloat16().eval()
    fast = torchweld.optimize(model, dtype=torch.int4)
    torchweld.warmup(fast, [prompt(2, 7, 2) | {"max_new_tokens": 3}], strict=True)
    torchweld.save(fast, path)
    weights = [each for key, each in parts_of(path)[1].items() if "step" not in key]
    assert sum(each.nbytes for each in weights) < 0.7 * model.num_parameters()
    assert_same(torchweld.load(path), fast, prompt(2, 9, 2))


def test_a_forged_step_is_refused_when_it_is_read(file, path):
    document, tensors = parts_of(file)
    text = tensors["__step_0__"].numpy().tobytes().replace(b"aten.silu.", b"aten.sil_.")
    forge(path, document, tensors | {"__step_0__": torch.frombuffer(bytearray(text), dtype=torch.uint8)})
    with pytest.raises(torchweld.ModelFileError, match=r"model\.weld: the operator 'aten\.sil_"):
        torchweld.load(path).generate(**prompt())


def test_a_model_that_generates_in_its_own_way_is_refused(path):
    class Shifted(hf.GPT2LMHeadModel):
        def prepare_inputs_for_generation(self, tokens, **kwargs):
            return super().prepare_inputs_for_generation((tokens + 1) % 50, **kwargs)

    for model, cause in (
        (Shifted(eager("gpt2").config).eval(), "its own way"),
        (eager("whisper"), "generate of its own"),
    ):
        with pytest.raises(torchweld.ModelFileError, match=cause):
            torchweld.save(torchweld.optimize(model), path)
    wrapped = peft.get_peft_model(eager("llama"), peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    with pytest.raises(torchweld.ModelFileError, match="merge_and_unload"):
        torchweld.save(torchweld.optimize(wrapped), path)


def test_a_file_that_only_generates_keeps_its_measured_error(path):
    fast = torchweld.optimize(eager("llama"), dtype=torch.int8)
    fast.generate(**prompt(), max_new_tokens=1)
    torchweld.save(fast, path)
    assert torchweld.explain(torchweld.load(path)).error == torchweld.explain(fast).error > 0
