"""`compile`, `info`, and the other commands on a saved model."""

import json
from pathlib import Path

import torch
import transformers

import torchweld
from tests.cli.test_bad_input import assert_refused
from tests.cli.test_commands import MLP
from tests.serving.generators import MODELS, prompt

FORMAT_1 = Path(__file__).parent.parent / "data" / "model-v1.weld"


def test_compile_then_bench_and_explain(cli, model_file, tmp_path):
    path = tmp_path / "[bold]model.bin"
    result = cli("compile", model_file(MLP), "-o", path, "--dtype", "int8")
    assert result.status == 0 and f"wrote {path}" in result.out and "(input=float32[s" in result.out
    data = json.loads(cli("bench", path, "--json", "--rounds", 1, "--batch", 3).out)
    assert (data["architecture"], data["dtype"], data["inputs"]) == (
        "Sequential",
        "int8",
        {"args[0]": "float32[3, 32]"},
    )
    assert 1e-4 < data["error"] < 0.1 and data["native_share"] > 0.99
    assert "int8" in {step["precision"] for step in json.loads(cli("explain", path, "--json").out)["report"]["steps"]}
    assert_refused(cli("bench", path, "--dtype", "bf16"), "was saved in int8")
    assert_refused(cli("bench", path, "--length", 5), "holds no call for these sizes")


def test_a_compiled_text_model_takes_a_tokenizers_output(cli, tmp_path):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=8, num_hidden_layers=0, num_attention_heads=1, intermediate_size=8
    )
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)
    assert cli("compile", tmp_path, "-o", tmp_path / "model.weld", "--length", 9).status == 0
    ids = torch.randint(50, (3, 5))
    inputs = {"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": torch.ones_like(ids)}
    torch.testing.assert_close(torchweld.load(tmp_path / "model.weld")(**inputs).logits, model(**inputs).logits)


def test_a_compiled_language_model_generates(cli, tmp_path):
    model = MODELS["llama"]().eval()
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path)
    assert cli("compile", tmp_path, "-o", tmp_path / "model.weld", "--length", 9).status == 0
    assert torch.equal(torchweld.load(tmp_path / "model.weld").generate(**prompt()), model.generate(**prompt()))


def test_bad_files_and_paths(cli, model_file, tmp_path):
    (tmp_path / "cut.weld").write_bytes(FORMAT_1.read_bytes()[:-9])
    assert_refused(cli("bench", tmp_path / "cut.weld"), "cut.weld: it is cut short")
    assert_refused(cli("explain", tmp_path / "absent.weld"), "absent.weld: No such file")
    assert_refused(cli("compile", FORMAT_1, "-o", tmp_path / "absent" / "model.weld"), "no such folder")
    recurrent = model_file("return nn.GRU(4, 4).double(), torch.ones(2, 4).double()")
    assert_refused(cli("compile", recurrent, "-o", tmp_path / "model.weld"), "cannot save GRU")


def test_info(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWELD_CACHE", str(tmp_path / "[red]"))
    (tmp_path / "[red]" / "kernels").mkdir(mode=0o700, parents=True)
    (tmp_path / "[red]" / "kernels" / "entry.o").write_bytes(bytes(99))
    (tmp_path / "[red]" / "weights").touch()
    data = json.loads(cli("info", "--json").out)
    assert data["isa"] in data["isas"] and data["versions"]["torch"] == torch.__version__
    assert (data["cache"]["kernels"]["bytes"], data["cache"]["kernels"]["problem"]) == (99, None)
    assert "not used" in data["cache"]["weights"]["problem"]
    printed = cli("info").out
    assert data["cpu"] in printed and str(tmp_path / "[red]") in printed
    monkeypatch.setenv("TORCHWELD_ISA", "mmx")
    assert_refused(cli("info"), "is not an instruction set")


def test_a_compiled_file_is_not_calibrated_on_random_input(cli, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(tmp_path)
    result = cli("compile", tmp_path, "-o", tmp_path / "model.weld", "--length", 16, "--dtype", "int8")
    assert "calibration: none" in result.out
    loaded, bright = torchweld.load(tmp_path / "model.weld"), 20 + torch.rand(1, 3, 16, 16)
    got, want = loaded(pixel_values=bright).logits, model(bright).logits
    assert (got - want).norm() < 0.05 * want.norm()
    assert "int8" in {step.precision for step in torchweld.explain(loaded).steps}
