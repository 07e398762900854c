"""Programs that generate."""

import intel_extension_for_pytorch as ipex
import pytest
import torch
import transformers as hf
from intel_extension_for_pytorch.quantization import WoqLowpMode, WoqWeightDtype, prepare

from tests.ipex2.models import check, llama, precisions

pytestmark = [
    pytest.mark.filterwarnings("error:some of .* runs uncompiled"),
    pytest.mark.filterwarnings("ignore::torchweld.AccuracyWarning"),
]
PROMPT = torch.arange(3, 12)[None]
STEPS = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def _check_generation(model, original, precision, autocast=False):
    with torch.inference_mode(), torch.autocast("cpu", enabled=autocast):
        reply = model.generate(PROMPT, **STEPS)
    with torch.no_grad():
        check(model, torch.stack(reply.logits, 1), original(reply.sequences).logits[:, -5:-1], precision)


@pytest.mark.parametrize(
    ("optimize", "dtype", "precision"),
    [(ipex.optimize_transformers, torch.float, "fp32"), (ipex.llm.optimize, torch.bfloat16, "bf16")],
)
def test_generation(optimize, dtype, precision):
    original = llama()
    model = optimize(original, dtype=dtype, deployment_mode=True, cache_weight_for_large_batch=True)
    _check_generation(model, original, precision, autocast=dtype == torch.bfloat16)


@pytest.mark.parametrize(("weights", "dtype"), [("INT8", torch.float), ("INT4", torch.float), ("INT8", torch.bfloat16)])
def test_weight_only_quantization(weights, dtype):
    original, model = llama(), llama()
    model.load_state_dict(original.state_dict())
    qconfig = ipex.quantization.get_weight_only_quant_qconfig_mapping(
        weight_dtype=WoqWeightDtype[weights], lowp_mode=WoqLowpMode.INT8, group_size=128
    )
    assert ipex.llm.optimize(model, dtype=dtype, quantization_config=qconfig, inplace=True) is model
    _check_generation(model, original, weights.lower(), autocast=dtype == torch.bfloat16)


def test_smooth_quant_is_calibrated_once_and_deployed_from_its_summary():
    original, qconfig = llama(), ipex.quantization.get_smooth_quant_qconfig_mapping(alpha=0.5)
    model = ipex.llm.optimize(original, quantization_config=qconfig, deployment_mode=False)
    prepared = prepare(model.eval(), qconfig, example_inputs=(PROMPT,))
    for batch in torch.randint(100, (3, 4, 24)):
        prepared(batch, attention_mask=torch.ones_like(batch))
    prepared.save_qconf_summary(qconf_summary="qconfig.json")
    model = ipex.llm.optimize(original, quantization_config=qconfig, qconfig_summary_file="qconfig.json")
    _check_generation(model, original, "int8")
    with pytest.warns(UserWarning, match="not quantized"):
        ipex.llm.optimize(original, quantization_config=qconfig)


def test_a_model_without_weights_generates_by_means_of_a_saved_one():
    original, qconfig = llama(), ipex.quantization.get_weight_only_quant_qconfig_mapping()
    quantized = ipex.llm.optimize(original, quantization_config=qconfig)
    traced = torch.jit.trace(quantized, PROMPT, strict=False)
    with pytest.warns(UserWarning, match="key-value cache"):
        torch.jit.freeze(traced).save("best_model.pt")

    with ipex.OnDevice(dtype=torch.bfloat16, device="meta"):
        model = hf.LlamaForCausalLM(original.config)
    assert {(each.device.type, each.dtype) for each in model.parameters()} == {("meta", torch.bfloat16)}
    assert (torch.empty(1).device.type, torch.get_default_dtype()) == ("cpu", torch.float32)
    model = ipex.llm.optimize(model.eval(), quantization_config=qconfig, inplace=True, deployment_mode=False)
    loaded = torch.jit.freeze(torch.jit.load("best_model.pt").eval())
    ipex._set_optimized_model_for_generation(model, optimized_model=loaded)
    with torch.autocast("cpu"):
        reply = model.generate(PROMPT, max_new_tokens=5)
    assert torch.equal(reply, quantized.generate(PROMPT, max_new_tokens=5)) and precisions(loaded) == {"int8"}
    check(loaded, loaded(PROMPT)[0], original(PROMPT).logits, "int8")


def test_what_is_lacking_is_refused():
    with pytest.raises(NotImplementedError, match="xpu"):
        ipex.llm.optimize(llama(), device="xpu")
    with pytest.raises(NotImplementedError, match=r"low_precision_checkpoint .*calibration="):
        ipex.llm.optimize(llama(), low_precision_checkpoint={})
    with pytest.raises(NotImplementedError, match="xpu"), ipex.OnDevice(torch.float, "xpu:0"):
        pass
    with ipex.OnDevice(torch.half, enabled=False):
        assert (torch.empty(1).is_cpu, torch.get_default_dtype()) == (True, torch.float32)
