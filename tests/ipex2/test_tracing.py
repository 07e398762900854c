"""Programs that optimize, trace, freeze, save and load."""

import copy
import io
import logging
import pickle
import warnings
from contextlib import nullcontext

import intel_extension_for_pytorch as ipex
import pytest
import torch
import transformers as hf
from torch import nn

import torchweld
from tests.ipex2.models import bert, check, classifier, precisions
from tests.support.precision import error

pytestmark = pytest.mark.filterwarnings("error:some of .* runs uncompiled")
BF16 = torch.bfloat16
HAS_TORCHSCRIPT = not torch.jit.script.__wrapped__.__module__.startswith("torchweld")


@pytest.mark.parametrize(("dtype", "precision"), [(None, "fp32"), (BF16, "bf16"), (torch.float16, "fp16")])
@torch.no_grad()
def test_an_image_model_is_traced_frozen_saved_and_loaded(dtype, precision):
    original, data, other = classifier(), torch.rand(2, 3, 16, 16), torch.rand(5, 3, 20, 20)
    ipex._C.disable_jit_linear_repack()
    model = ipex.optimize(original.to(memory_format=torch.channels_last), dtype=dtype)
    with torch.autocast("cpu", dtype) if dtype else nullcontext():
        model = torch.jit.freeze(torch.jit.trace(model, data))
        result = model(data)
    check(model, result, original(data), precision)
    assert result.dtype == (dtype or torch.float32) and torch.equal(model(data), result)
    model.save("model.pt")

    loaded = torch.jit.freeze(torch.jit.load("model.pt").eval())
    check(loaded, loaded(other), original(other), precision)
    with torch.autocast("cpu"):
        assert torch.equal(loaded(data), result)
    if dtype:
        assert torch.equal(pickle.loads(pickle.dumps(loaded))(data.to(dtype)), result)


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "fp32"), (BF16, "bf16")])
def test_bert_is_traced_by_position_or_by_keyword(dtype, precision):
    original, data = bert(), torch.randint(100, (2, 12))
    with torch.no_grad(), torch.autocast("cpu", enabled=dtype == BF16):
        first = torch.jit.trace(ipex.optimize(original, dtype=dtype), (data,), check_trace=False, strict=False)
        second = torch.jit.trace(ipex.optimize(original, dtype=dtype), example_kwarg_inputs={"input_ids": data})
    torch.jit.save(torch.jit.optimize_for_inference(second), buffer := io.BytesIO())
    buffer.seek(0)
    for model in (torch.jit.freeze(first), torch.jit.load(buffer, map_location="cpu")):
        longer = torch.randint(100, (3, 17))
        check(model, model(longer)[0], original(longer).last_hidden_state, precision)


def test_a_scripted_model_is_saved_from_its_sample_input_or_says_what_it_needs():
    original, data = classifier(), torch.rand(2, 3, 16, 16)
    with pytest.raises(torchweld.ModelFileError, match="has not been called"):
        torch.jit.script(ipex.optimize(original)).save("model.pt")
    torch.jit.save(torch.jit.freeze(torch.jit.script(ipex.optimize(original, sample_input=data))), "model.pt")
    loaded = torch.jit.load("model.pt")
    check(loaded, loaded(data), original(data), "fp32")
    assert "ipex::conv2d_relu" in str(loaded.graph_for(data))


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_a_bf16_model_takes_bf16_inputs(autocast):
    original, data = classifier(), torch.rand(2, 3, 16, 16)
    model = ipex.optimize(original, dtype=BF16)
    for each in (model, copy.deepcopy(model)):
        with torch.autocast("cpu", enabled=autocast):
            result = each(data.to(BF16))
        check(each, result, original(data), "bf16")
        assert result.dtype == BF16
    assert model(data).dtype == torch.float32 and original[0].weight.dtype == torch.float32


@torch.no_grad()
def test_tracing_under_autocast_leaves_the_model_as_it_was():
    original, data = classifier(), torch.rand(2, 3, 16, 16)
    model = ipex.optimize(original)
    with torch.autocast("cpu"):
        traced = torch.jit.trace(model, data)
    check(traced, traced(data), original(data), "bf16")
    check(model, model(data), original(data), "fp32")


@pytest.mark.parametrize(
    ("dtype", "autocast", "precision"), [(None, False, "fp32"), (BF16, True, "bf16"), (BF16, False, "bf16")]
)
@torch.no_grad()
def test_the_dynamo_backend(dtype, autocast, precision):
    torch.compiler.reset()
    original, data = classifier(), torch.rand(2, 3, 16, 16)
    model = torch.compile(ipex.optimize(original, dtype=dtype, weights_prepack=False), backend="ipex")
    with torch.autocast("cpu", enabled=autocast):
        result = model(data)
    check(model, result, original(data), precision)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_fast_bert_infers_and_trains(dtype):
    original, data, labels = bert(hf.BertForSequenceClassification), torch.randint(100, (4, 12)), torch.arange(4) % 2
    model = ipex.fast_bert(original, dtype=dtype, unpad=True)
    with torch.no_grad():
        check(model, model(data).logits, original(data).logits, "bf16" if dtype == BF16 else "fp32")

    twin = copy.deepcopy(original).train()
    model, optimizer = ipex.fast_bert(original.train(), dtype, torch.optim.SGD(original.parameters(), 0.1))
    losses = []
    for each, own in ((model, optimizer), (twin, torch.optim.SGD(twin.parameters(), 0.1))):
        torch.manual_seed(1)
        for _ in range(3):
            with torch.autocast("cpu", enabled=dtype == BF16):
                loss = each(data, labels=labels).loss
            own.zero_grad()
            loss.backward()
            own.step()
        losses.append(loss.detach())
    assert error(*losses) < (0.02 if dtype == BF16 else 1e-4)
    assert ("bf16" if dtype == BF16 else "fp32") in precisions(model) and torchweld.explain(model).native_share > 0


def test_the_logging_level(caplog):
    logging.getLogger("torchweld").addHandler(caplog.handler)
    try:
        for level, speaks in ((logging.WARNING, False), (logging.INFO, True)):
            ipex.set_logging_level(level)
            model, data = ipex.optimize(original := classifier()), torch.rand(1, 3, 8, 8)
            check(model, model(data), original(data), "fp32")
            assert ("tracing Sequential" in caplog.text) == speaks
    finally:
        ipex.set_logging_level(logging.NOTSET)
        logging.getLogger("torchweld").removeHandler(caplog.handler)


def test_other_modules_and_files_are_left_to_torch():
    model, data = nn.Linear(3, 2).eval(), torch.rand(1, 3)
    if not HAS_TORCHSCRIPT:
        with pytest.raises(RuntimeError, match=r"this torch has no torch\.jit\.trace"):
            torch.jit.trace(model, data)
        return
    torch.jit.save(torch.jit.freeze(torch.jit.trace(model, data)), "real.pt")
    loaded = torch.jit.load("real.pt")
    assert isinstance(loaded, torch.jit.ScriptModule) and torch.allclose(loaded(data), model(data))
    for convert in (torch.jit.script, lambda outer: torch.jit.trace(outer, data)):
        with pytest.warns(RuntimeWarning, match="'0' runs uncompiled .* inside TorchScript"):
            assert torch.allclose(convert(nn.Sequential(ipex.optimize(model)))(data), model(data))
    torch.jit.trace(ipex.optimize(model), data).save("ours.pt")
    with pytest.raises(TypeError, match="loaded from torchweld's file"):
        torch.jit.trace(nn.Sequential(torch.jit.load("ours.pt")), data)


class _Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


@pytest.mark.parametrize("way", ["torch.compile", "autocast", "fp16"])
@torch.no_grad()
def test_a_recurrent_layer_keeps_its_kernels(way):
    original, data = _Tagger().eval(), torch.rand(5, 2, 8)
    model = ipex.optimize(original, dtype={"autocast": BF16, "fp16": torch.float16}.get(way))
    model = torch.compile(model, backend="ipex", mode="max-autotune") if way == "torch.compile" else model
    with torch.autocast("cpu", enabled=way == "autocast"), warnings.catch_warnings(action="ignore"):
        result = [model(data) for _ in range(3)][-1]  # under autocast, the module around the layer runs in Python
    assert error(result, original(data)) < 0.02
    assert any(step.operators == ("recur",) and step.engine == "native" for step in torchweld.explain(model).steps)


@pytest.mark.parametrize(("weights", "inputs"), [(torch.float16, BF16), (BF16, torch.float32), (BF16, BF16)])
@torch.no_grad()
def test_a_checkpoint_in_half_precision_takes_either_input(weights, inputs):
    original, data = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), torch.rand(5, 8)
    model = ipex.optimize(copy.deepcopy(original).to(weights), dtype=BF16)
    check(model, model(data.to(inputs)), original(data), "bf16")


class _Logging(nn.Linear):
    def forward(self, x):
        logging.getLogger(__name__).debug("called")
        return super().forward(x)


def test_a_model_that_stays_in_python_says_so_once():
    model, data = ipex.optimize(_Logging(3, 2).eval()), torch.rand(1, 3)
    with pytest.warns(RuntimeWarning, match="some of _Logging runs uncompiled") as caught:
        for _ in range(4):
            model(data)
    assert len(caught) == 1


def test_so_does_one_whose_layers_stay_in_aten():
    with pytest.warns(RuntimeWarning, match="runs uncompiled .*float64"):
        ipex.optimize(nn.Linear(3, 2).double().eval())(torch.rand(1, 3).double())


def test_what_is_lacking_is_named_with_what_to_use():
    model = torch.jit.script(ipex.optimize(classifier()))
    with pytest.raises(AttributeError, match=r"no ipex\.xpu.*torch\.xpu"):
        ipex.xpu.synchronize()
    with pytest.raises(ModuleNotFoundError, match=r"no ipex\.llm\.modules.*torch's own layers"):
        import intel_extension_for_pytorch.llm.modules  # noqa: F401
    with pytest.raises(ValueError, match=r"ipex\.quantization"):
        ipex.optimize(classifier(), dtype=torch.int8)
    with pytest.raises(NotImplementedError, match="_extra_files"):
        model.save("model.pt", _extra_files={"labels": "a"})
    with pytest.raises(RuntimeError, match=r"\.eval\(\)"):
        torch.jit.freeze(model.train())
