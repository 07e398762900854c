"""The examples for the dpcpp device, as they are."""

import json
import re
import runpy

import pytest


@pytest.fixture
def printed_by(tmp_path, monkeypatch, capsys, pytestconfig):
    def run(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(pytestconfig.rootpath / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_inference_agrees_with_the_cpu(printed_by):
    out = printed_by("ipex_inference.py")
    differences = re.findall(r"difference from CPU (\S+)", out)
    assert len(differences) == 2 and max(map(float, differences)) <= 1e-5
    assert out.count("ipex::conv2d_relu") == 2


def test_bf16_training_learns_the_digits(printed_by):
    out = printed_by("ipex_bf16_training.py")
    assert "stored in bf16: True" in out
    assert float(re.search(r"unseen digits: (\S+)", out)[1]) >= 0.8


def test_int8_calibration_writes_its_file(printed_by, tmp_path):
    out = printed_by("ipex_int8_calibration.py")
    assert "stored in int8: True" in out
    assert float(re.search(r"from fp32: (\S+)", out)[1]) <= 0.1
    entries = json.loads((tmp_path / "configure.json").read_text())
    assert [entry["name"] for entry in entries] == ["Convolution", "Relu", "MaxPooling", "Linear"]
