import copy

import pytest
import torch

import torchweld
from tests.support.precision import conv_net, error, images, layers_of, mlp, precisions_of, rows


@pytest.mark.parametrize(
    ("row", "shown"), [("avx512_bf16", "bf16"), ("avx512", "bf16 widened"), ("avx2", "bf16 widened")]
)
def test_explain_says_whether_the_dot_instruction_ran(row, shown, use_isa):
    use_isa(row)
    model, (x,) = mlp(), rows(1)
    fast = torchweld.optimize(model, dtype=torch.bfloat16)
    result = fast(x)
    assert result.dtype == torch.float32
    assert 1e-4 < error(result, model(x)) < 1e-2
    assert precisions_of(fast) == [shown] * 3
    assert torchweld.explain(fast).error == pytest.approx(error(result, model(x)))


def test_with_the_dot_instruction_activations_stay_in_bf16_between_convolutions(use_isa):
    use_isa("avx512_bf16")
    model, (x,) = conv_net(), images(1)
    fast = torchweld.optimize(model, dtype=torch.bfloat16)
    assert error(fast(x), model(x)) < 1e-2
    steps = torchweld.explain(fast).steps
    assert len(steps) == len(layers_of(fast)) + 2  # the pool, and the result's change of layout
    assert all(step.precision.startswith("bf16") for step in steps[:-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("build", "inputs"), [(mlp, rows), (conv_net, images)])
def test_half_models_and_autocast_give_eager_dtypes(dtype, build, inputs):
    model, (x,) = build(), inputs(1)
    exact, half = model(x), copy.deepcopy(model).to(dtype)
    fast_half, fast = torchweld.optimize(half), torchweld.optimize(model)
    with torch.autocast("cpu", dtype):
        under_autocast = fast(x)
    for optimized, result in ((fast_half, fast_half(x.to(dtype))), (fast, under_autocast)):
        assert result.dtype == dtype
        assert error(result, exact) < 2e-2
        assert not torchweld.explain(optimized).fallbacks
        assert all(
            precision.startswith("bf16" if dtype == torch.bfloat16 else "fp16")
            for precision in precisions_of(optimized)
        )
    assert error(fast(x), exact) < 1e-5


def test_amx_hardware_gets_onednn_for_lower_precision_only(monkeypatch):
    monkeypatch.setattr("torchweld._settings.has_amx", lambda isa: True)
    model, (x,) = mlp(), rows(1)
    for options, engine in (
        ({}, "native"),
        ({"dtype": torch.int8}, "onednn"),
        ({"dtype": torch.int8, "engine": "native"}, "native"),
    ):
        fast = torchweld.optimize(model, **options)
        assert error(fast(x), model(x)) < 4e-2
        assert {step.engine for step in layers_of(fast)} == {engine}
