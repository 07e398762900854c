import dataclasses

import llvmlite.binding as llvm
import pytest
import torch

from tests.support.harness import check, constant
from tests.support.tensors import values
from torchweld._codegen import isa as table
from torchweld._codegen import jit
from torchweld._codegen.formula import apply
from torchweld._codegen.isa import ISAS, select_isa
from torchweld._ir import compute


@pytest.fixture
def avx2_host(monkeypatch):
    monkeypatch.delenv("TORCHWELD_ISA", raising=False)
    monkeypatch.setattr(table, "_host_features", lambda: ISAS["avx2"].features)


def test_the_best_row_of_the_host_is_chosen(avx2_host, monkeypatch):
    assert select_isa().name == "avx2"
    monkeypatch.setattr(table, "_host_features", lambda: ISAS["avx512_vnni"].features)
    assert select_isa().name == "avx512_vnni"
    monkeypatch.setenv("TORCHWELD_ISA", " AVX2 ")
    assert select_isa().name == "avx2"


def test_a_host_with_no_row(avx2_host, monkeypatch):
    monkeypatch.setattr(table, "_host_features", frozenset)
    assert select_isa() is None


@pytest.mark.parametrize(("name", "message"), [("sse9", "choose from avx512"), ("avx512", "CPU lacks: it has avx2")])
def test_a_bad_choice_says_what_to_choose(avx2_host, monkeypatch, name, message):
    monkeypatch.setenv("TORCHWELD_ISA", name)
    with pytest.raises(ValueError, match=message):
        select_isa()


def test_a_row_that_the_host_lacks_runs_from_portable_definitions(avx2_host, monkeypatch):
    features, targets, submit = llvm.get_host_cpu_features(), [], jit._queue.submit
    features.update({name: False for name in features if name.startswith(("avx512", "avx10", "amx"))})
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "generic")
    monkeypatch.setattr(jit._queue, "submit", lambda text, target: targets.append(target) or submit(text, target))
    wide = dataclasses.replace(ISAS["avx512"], name="portable")  # so that no kernel is in memory yet
    epilogue = apply("tanh", compute.SUM).to(torch.bfloat16)
    check(compute.linear, values(13, 21), constant(values(61, 21)), None, epilogue, [], isa=wide)
    check(compute.attention, *(values(1, 2, 19, 8, seed=seed) for seed in range(3)), None, None, True, isa=wide)
    assert targets and not any("+avx512f" in features for _, _, features in targets)
