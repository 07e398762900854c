"""Both commands, through the real compiler."""

import itertools
import json

import pytest
import transformers

import torchweld

MLP = """
    print("building")
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 16)), torch.randn(8, 32)
"""


def test_bench_json_is_alone_on_stdout(cli, model_file):
    result = cli("bench", model_file(MLP), "--json", "--rounds", 1, "--threads", 1)
    data = json.loads(result.out)
    assert result.status == 0
    assert data["error"] <= 1e-4
    assert data["speedup"] == pytest.approx(data["eager_seconds"] / data["torchweld_seconds"])
    assert (data["threads"], data["fallbacks"], data["inputs"]) == (1, 0, {"args[0]": "float32[8, 32]"})
    assert result.err == "building\n"


def test_bench_prints_speed_beside_error(cli, model_file):
    rows = [line.split() for line in cli("bench", model_file(MLP), "--rounds", 1).out.splitlines()]
    ((_, _, speed, error),) = (row for row in rows if row[:1] == ["torchweld"])
    assert float(speed.removesuffix("x")) > 0
    assert float(error) <= 1e-4


@pytest.mark.parametrize("is_wrong", [lambda call: call == 0, lambda call: call > 0], ids=["first", "timed"])
def test_bench_gives_a_wrong_answer_no_speed(cli, model_file, monkeypatch, is_wrong):
    calls = itertools.count()
    monkeypatch.setattr(torchweld, "optimize", lambda model, **_: lambda x: model(x) + is_wrong(next(calls)))
    result = cli("bench", model_file(MLP), "--json", "--rounds", 1)
    assert (result.status, result.out) == (1, "")
    assert "the answer is wrong" in result.err


def test_bench_times_a_model_that_has_no_one_answer(cli, model_file):
    body = """
        class Sampler(nn.Module):
            def forward(self, x):
                return x + torch.randn_like(x)

        return Sampler(), torch.zeros(64)
    """
    data = json.loads(cli("bench", model_file(body), "--json", "--rounds", 1).out)
    assert data["error"] > 0.5 and data["speedup"] > 0


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_dtype_lowers_the_precision(cli, model_file, dtype):
    data = json.loads(cli("bench", model_file(MLP), "--json", "--rounds", 1, "--dtype", dtype).out)
    assert 1e-4 < data["error"] < 0.1
    assert (data["calibration"] is not None) == (dtype == "int8")


def test_explain_shows_names_as_typed(cli, model_file):
    source = model_file(MLP, name="[bold]:smile:.py")
    result = cli("explain", source)
    assert result.status == 0
    assert source in result.out
    assert "relative L2 error against eager" in result.out


def test_explain_gives_every_step_and_a_page(cli, model_file, tmp_path):
    source, page = model_file(MLP, name="<b>.py"), tmp_path / "report.html"
    short, full = cli("explain", source).out, cli("explain", source, "--full", "--html", page).out
    assert "--full" in short and len(full.splitlines()) >= len(short.splitlines()) + 3  # a heading and two layers
    assert "&lt;b&gt;.py" in page.read_text() and "<b>.py" not in page.read_text()


def test_explain_a_folder_as_json(cli, tmp_path):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    data = json.loads(cli("explain", tmp_path, "--json", "--batch", 2, "--length", 9).out)
    assert data["architecture"] == "BertForSequenceClassification"
    assert data["inputs"]["input_ids"] == "int64[2, 9]"
    assert data["error"] <= 1e-4
    assert data["report"]["steps"]
