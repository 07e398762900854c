"""A file that is cut, altered, newer or past a limit is refused by name."""

import os
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import torchweld
from tests.serialize.forging import forge, parts_of
from tests.serialize.models import mlp, saved, tokens
from torchweld._serialize.format import checksums, limits, operators


def assert_refused(path, cause):
    with pytest.raises(torchweld.ModelFileError, match=f"^{re.escape(str(path))}: .*{cause}"):
        torchweld.load(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "cut short"),
        (lambda content: content[:100], "cut short"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: content + b"\0", "altered: 1 bytes follow"),
        (lambda content: content.replace(b"aten.relu.", b"aten.gelu."), "altered: its checksum"),
        (lambda content: content.replace(b'"norm.bias"', b'"norm.bia5"', 1), "altered: its checksum"),
        (lambda content: content.replace(b'"torchweld":"1"', b'"torchweld":"3"'), "format '3'.*newer torchweld"),
        (lambda content: (1 << 60).to_bytes(8, "little") + content[8:], "over the limit"),
        (lambda content: b"PK\3\4" + content, "not a saved torchweld model"),
        (lambda content: safetensors.torch.save({"weight": torch.ones(2)}), "not a saved torchweld model"),
    ],
)
def test_damage(format_1, path, damage, cause):
    path.write_bytes(damage(format_1.read_bytes()))
    assert_refused(path, cause)


def test_what_is_no_file(path):
    with pytest.raises(FileNotFoundError):
        torchweld.load(path)
    assert_refused(path.parent, "not a regular file")
    os.mkfifo(path)
    assert_refused(path, "not a regular file")


def test_a_large_file_is_hashed_once_and_again_when_it_is_touched(path, monkeypatch):
    saved(mlp(768), path, torch.ones(1, 768))
    assert path.stat().st_size > checksums.ALWAYS_HASHED_BYTES
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "digest_of")
        torchweld.load(path)
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"altered!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_refused(path, "altered")


def test_a_loaded_model_outlives_its_file_but_never_reads_other_weights(path):
    x = torch.randn(2, 16)
    fast, loaded = saved(mlp(), path, x)
    other = torchweld.load(path)
    with path.open("r+b") as file:
        path.unlink()
        assert torch.equal(loaded.forward.in_aten((x,), {})(), mlp()(x))
        expected = loaded(x)
        file.truncate(100)
    assert torch.equal(loaded(x), expected) and torch.equal(fast(x), expected)
    with pytest.raises(torchweld.ModelFileError, match="written to after it was loaded"):
        torchweld.save(other, path)


def first(trace, op):
    return next(node for node in trace["nodes"] if node["op"] == op)


def nested(depth):
    return ["add", 1, nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda trace: trace["nodes"][0].update(op="aten.from_file.default"), "'aten.from_file.default' is not on"),
        (lambda trace: trace["nodes"][0].update(op="aten.add.out"), "is not on the list"),
        (lambda trace: trace["nodes"][0].update(op="builtins.eval"), "is not on the list"),
        (lambda trace: trace["nodes"][0].update(op="aten.add.__class__"), "which torch .* lacks"),
        (lambda trace: trace["nodes"][0].update(args=[]), "wrong arguments"),
        (lambda trace: trace["nodes"][0].update(args=[{"value": 999}, 1]), "no earlier value 999"),
        (lambda trace: trace["nodes"][0].update(module="\x1b[2J"), "control characters"),
        (lambda trace: trace["sizes"].append("__import__('os').abort()"), "is not a size"),
        (lambda trace: trace["sizes"].append(["pow", 10, 10**10]), "exponent"),
        (lambda trace: trace["sizes"].append(["pow", ["pow", ["pow", 9, 16], 16], 16]), "terms.*over the limit"),
        (lambda trace: trace["sizes"].append(nested(100)), "nesting.*over the limit"),
        (lambda trace: trace["types"].append(["float32", [1 << 40], [0]]), "4 TiB, over the limit of 64 GiB"),
        (lambda trace: trace["types"].append(["float32", [1] * 33, [1] * 33]), "axes.*over the limit"),
        (lambda trace: trace["types"].append(["float32", [-1], [1]]), "not a whole number"),
        (lambda trace: trace.update(example=[[1 << 20, 1 << 20]]), "over the limit|breaks its own conditions"),
        (lambda trace: trace["weights"][1].__setitem__(0, "absent"), "no tensor 'absent'"),
        (lambda trace: trace.pop("nodes"), "malformed"),
    ],
)
def test_a_forged_graph(format_1, path, change, cause):
    document, tensors = parts_of(format_1)
    change(document["traces"][0])
    forge(path, document, tensors)
    assert_refused(path, cause)


def test_a_weight_that_is_smaller_than_its_type(format_1, path):
    document, tensors = parts_of(format_1)
    forge(path, document, tensors | {"head.weight": torch.ones(2)})
    assert_refused(path, "'head.weight' is not what its graph describes")


def test_a_type_that_its_operator_does_not_give_reaches_no_kernel(format_1, path):
    document, tensors = parts_of(format_1)
    first(document["traces"][0], "aten.convolution.default")["args"][3] = [1]
    forge(path, document, tensors)
    with pytest.raises(torchweld.ModelFileError, match="does not give the tensor that its graph describes"):
        torchweld.load(path)(tokens())


@pytest.mark.parametrize("limit", ["HEADER_BYTES", "DOCUMENT_BYTES", "TRACES", "NODES"])
def test_limits(format_1, limit, monkeypatch):
    monkeypatch.setattr(limits, limit, getattr(limits, limit)._replace(most=0))
    assert_refused(format_1, "over the limit of 0")


def test_every_listed_operator_is_torchs():
    for namespace in ("aten", "prims"):
        assert [
            name for name in operators._ALLOWED[namespace] if not hasattr(getattr(torch.ops, namespace), name)
        ] == []


def test_fuzzing_under_a_cap_on_memory_and_time(format_1, tmp_path):
    command = [sys.executable, "-m", "tests.serialize.fuzz", format_1, tmp_path, "0", "300"]
    result = subprocess.run(command, cwd=format_1.parents[2], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-500:] + result.stderr[-3000:]
