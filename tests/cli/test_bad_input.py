"""Bad input ends in one line that names the cause."""

import json
import sys

import pytest
import transformers


def assert_refused(result, cause):
    assert result.status == 1
    assert result.out == ""
    last_line = result.err.splitlines()[-1]
    assert last_line.startswith("torchweld: error: ")
    assert cause in last_line


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return (", "SyntaxError"),
        ("raise ValueError('no [/red]\\nweights')", "ValueError: no [/red] weights"),
        ("return nn.ReLU()", "but returned ReLU"),
        ("return torch.ones(1), nn.ReLU()", "but returned (Tensor, ReLU)"),
        ("return nn.Linear(3, 3), torch.ones(1, 4)", "fails on its inputs in eager"),
    ],
)
def test_faulty_function(cli, model_file, body, cause):
    assert_refused(cli("bench", model_file(body)), cause)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "MODEL is empty"),
        ("absent.py:build", "no such file: absent.py"),
        ("model.py", "as in model.py:build"),
        ("model.py:other", "no function named 'other'"),
        ("weights.pt", "weights.pt is a file"),
        ("./[/absent]", "no such folder: ./[/absent]"),
        (".", "has no config.json"),
    ],
)
def test_faulty_source(cli, tmp_path, monkeypatch, source, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").touch()
    (tmp_path / "weights.pt").touch()
    assert_refused(cli("explain", source), cause)


def test_sizes_are_not_silently_ignored(cli, model_file):
    assert_refused(cli("bench", model_file("pass"), "--batch", 2), "makes its own inputs")


def test_folder_without_weights(cli, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    assert_refused(cli("bench", tmp_path), "model.safetensors")


def test_code_in_a_model_folder_is_not_run(cli, tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config", "AutoModel": "homemade.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "homemade.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    assert_refused(cli("bench", tmp_path), "needs its own code")
    assert not (tmp_path / "ran").exists()


def test_missing_transformers_names_the_extra(cli, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(cli("bench", tmp_path), "torchweld[hub]")


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_counts_must_be_positive(cli, capsys, value):
    with pytest.raises(SystemExit, match="2"):
        cli("bench", "model.py:build", "--threads", value)
    assert "is not a positive integer" in capsys.readouterr().err
