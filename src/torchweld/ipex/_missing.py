"""What to say of the parts of IPEX that torchweld lacks."""

from __future__ import annotations

import torch

_GPU = "torchweld runs on CPUs. For an Intel GPU, use torch's own torch.xpu"
_PLAIN = "Write the model with torch's own layers, and ipex.optimize fuses them"
_INSTEAD = {
    "xpu": _GPU,
    **dict.fromkeys(("nn", "llm.modules", "llm.functional"), _PLAIN),
    "optim": "Use torch.optim",
    "cpu": "Start several workers with ipexrun, or call one model from several threads",
    "verbose": "Use torchweld.explain(model)",
    **dict.fromkeys(("set_fp32_math_mode", "FP32MathMode"), "Pass dtype=torch.bfloat16 to ipex.optimize"),
    **dict.fromkeys(
        ("quantization.gptq", "quantization.awq"), "Use torchweld.optimize(dtype=torch.int4, calibration=)"
    ),
}


def lacking(name: str) -> str:
    """`name` is dotted, from the package on."""
    known = (text for part, text in _INSTEAD.items() if f"{name}.".startswith(f"{part}."))
    return f"torchweld has no ipex.{name}. {next(known, 'Its page on IPEX lists the names that it has')}"


def check_device(device: str | torch.device, *allowed: str) -> None:
    if str(device).partition(":")[0] not in allowed:
        raise NotImplementedError(f"device={device!r} is not supported: {_GPU}")
