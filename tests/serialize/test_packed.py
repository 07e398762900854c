"""The cache of packed weights: shared, private, bounded and disposable."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran
from tests.serialize.models import bert, mlp, saved, tokens
from torchweld._codegen import cache
from torchweld._codegen.isa import ISAS, select_isa
from torchweld._serialize import loading, packed
from torchweld._serialize.format import checksums, container

X = torch.linspace(-1, 1, 48).view(3, 16)
_WORKER = """
import sys, torch, torchweld

model = torchweld.load(sys.argv[1])
output = model(torch.arange(18).view(2, 9) * 7 % 12)
assert not {"transformers", "torch._dynamo"} & set(sys.modules)
mapped = [line.split()[4] for line in open("/proc/self/maps") if ".packed" in line]
print(output.pooler_output.tolist(), *mapped, sep=";")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "folder", lambda: tmp_path / "weights")  # kernels stay in the suite's cache
    return tmp_path / "weights"


@pytest.fixture
def expected(path):
    return saved(mlp(), path, X)[0](X)


def bundles(folder):
    return sorted(folder.rglob("*.packed"))


def assert_answers(path, expected):
    loaded = torchweld.load(path)
    assert torch.equal(loaded(X), expected)
    assert_only_kernels_ran(loaded)
    return loaded


def test_workers_that_start_together_without_the_source_map_the_same_file(path, tmp_path):
    options = {"dtype": torch.int8, "calibration": [tokens()], "engine": "native"}
    answer = saved(bert(), path, tokens(), options=options)[0](tokens()).pooler_output.tolist()
    shutil.copytree(cache.folder(), tmp_path / "kernels")
    environment = os.environ | {"TORCHWELD_CACHE": str(tmp_path)}

    def start():
        command = [sys.executable, "-c", _WORKER, path]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

    printed = [worker.communicate(timeout=300)[0] for worker in [start(), start()]]
    (bundle,) = bundles(tmp_path)
    assert printed == [f"{answer};{bundle.stat().st_ino}\n"] * 2


def test_the_first_process_also_runs_on_the_mapped_pages(path, expected, folder):
    loaded = assert_answers(path, expected)
    (bundle,) = bundles(folder)
    (line,) = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(bundle) in line)
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    (runner,) = (each for each in loaded.forward.runners if each.executable)
    keys = runner.executable.constants._keys.values()
    values = [loaded.forward._packed.get(key) for key in keys]
    assert len(values) >= 4 and all(start < packed._tensor_in(value).data_ptr() < end for value in values)


def test_a_warm_cache_reads_no_weight(path, expected, monkeypatch):
    assert_answers(path, expected)
    loaded = torchweld.load(path)
    monkeypatch.delattr(container.ModelFile, "read")
    assert torch.equal(loaded(X), expected) and loaded(X[:1]).shape == (1, 8)


def test_every_constant_of_an_image_model_is_shared(path, monkeypatch):
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3, groups=64)
    x = torch.randn(1, 64, 28, 28)
    expected = saved(nn.Sequential(*layers).eval(), path, x)[1](x)
    loaded = torchweld.load(path)
    monkeypatch.delattr(container.ModelFile, "read")
    assert torch.equal(loaded(x), expected)


def test_other_weights_instruction_sets_and_code_have_their_own_entries(path, expected, folder, monkeypatch):
    assert_answers(path, expected)
    model = mlp()
    model[0].weight.neg_()
    assert_answers(path, expected := saved(model, path, X)[0](X))
    monkeypatch.setattr(packed, "code_fingerprint", lambda: "another release")
    assert_answers(path, expected)
    other = next(isa for isa in (ISAS["avx2"], ISAS["avx512"]) if isa != loading.isa_or_warn())
    monkeypatch.setattr(loading, "isa_or_warn", lambda: other)
    torch.testing.assert_close(torchweld.load(path)(X), expected)
    assert len({bundle.parent for bundle in bundles(folder)}) == 4


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-99], lambda old: old[:-999] + b"?" * 999])
def test_a_damaged_entry_is_made_again(path, expected, folder, damage):
    assert_answers(path, expected)
    (bundle,) = bundles(folder)
    content = bundle.read_bytes()
    bundle.write_bytes(damage(content))
    assert_answers(path, expected)
    assert bundle.read_bytes() == content


def test_it_is_private_and_may_be_deleted_at_any_time(path, expected, folder):
    loaded = assert_answers(path, expected)
    assert not any(each.stat().st_mode & 0o077 for each in (folder, *folder.iterdir(), *bundles(folder)))
    shutil.rmtree(folder)
    torch.testing.assert_close(loaded(X[:2]), expected[:2])


@pytest.mark.parametrize("obstacle", ["others can write", "no folder", "too large"])
def test_a_model_runs_without_it(path, expected, folder, obstacle, monkeypatch):
    if obstacle == "others can write":
        folder.mkdir()
        folder.chmod(0o777)
    elif obstacle == "no folder":
        folder.touch()
    else:
        monkeypatch.setattr(packed, "MAX_BYTES", 1000)
    assert_answers(path, expected)
    assert bundles(folder) == []


def run_scaled(path, factor):
    """Another model of the same size."""
    model = mlp()
    model[0].weight.mul_(factor)
    saved(model, path, X)[1](X)


def test_the_model_that_was_used_longest_ago_makes_room(path, expected, folder, monkeypatch):
    assert_answers(path, expected)
    (kept,) = bundles(folder)
    run_scaled(path.with_name("other.weld"), 2)
    (stale,) = set(folder.iterdir()) - {kept.parent}
    os.utime(kept.parent, (0, 0))
    os.utime(stale, (1, 1))
    assert_answers(path, expected)
    monkeypatch.setattr(packed, "MAX_BYTES", int(2.5 * kept.stat().st_size))
    run_scaled(path, 3)
    assert kept.exists() and not stale.exists() and len(bundles(folder)) == 2


def test_only_what_torchweld_wrote_is_deleted(path, expected, folder, tmp_path, monkeypatch):
    assert_answers(path, expected)
    (bundle,) = bundles(folder)
    own, alike, entry = bundle.parent, folder / ("0" * 32), bundle.read_bytes()
    others = [folder / "notes", own / "mine.packed", own / f"{'0' * 32}.packed", own / "tmpab12cd34", own / "a" / "b"]
    copies = [alike / bundle.name, own / "backup.packed", tmp_path / "elsewhere" / bundle.name]
    contents = dict.fromkeys(others, b"mine" * 9999) | dict.fromkeys(copies, entry) | {alike / "dry-run-0": b""}
    for file, content in contents.items():
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    links = {folder / ("1" * 32): tmp_path / "elsewhere", own / f"{'1' * 32}.packed": path}
    for link, target in links.items():
        link.symlink_to(target)
    (folder / ("2" * 32)).mkdir()
    assert_answers(path, expected)
    monkeypatch.setattr(packed, "MAX_BYTES", int(1.5 * len(entry)))
    run_scaled(path, 2)
    assert not bundle.exists() and (folder / ("2" * 32)).is_dir() and all(link.is_symlink() for link in links)
    assert {file: file.read_bytes() for file in contents} == contents


def test_marks_of_checked_files_push_out_only_each_other(path, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWELD_CACHE", str(tmp_path))
    monkeypatch.setattr(checksums, "ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(checksums, "_MOST_STAMPS", 1)
    mine = cache.private(tmp_path / "checked") / ("0" * 64)
    mine.write_text("\n")
    for name in "abc":
        torchweld.load(shutil.copy(path, tmp_path / name))
    assert mine.exists() and len(os.listdir(mine.parent)) == 2


@pytest.mark.parametrize("is_altered", [False, True])
def test_what_this_process_wrote_needs_no_second_hash_unless_it_was_altered(tmp_path, monkeypatch, is_altered):
    monkeypatch.setenv("TORCHWELD_CACHE", str(tmp_path))
    monkeypatch.setattr(checksums, "ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(checksums, "_wait_for_tick", lambda changed: True)
    hashed, digest_of, trust = [], checksums.digest_of, checksums.trust
    monkeypatch.setattr(checksums, "digest_of", lambda *args: hashed.append(args) or digest_of(*args))

    def trust_later(*args):
        if is_altered:
            (bundle,) = packed.folder().rglob("*.packed")
            with bundle.open("ab") as file:
                file.write(b"more")
        trust(*args)

    monkeypatch.setattr(checksums, "trust", trust_later)
    weights = packed.PackedWeights(b"a model", select_isa())
    weights.add("key", torch.arange(9.0))
    assert (weights.share(), bool(hashed)) == (not is_altered, is_altered)
    assert torch.equal(weights.get("key"), torch.arange(9.0))
