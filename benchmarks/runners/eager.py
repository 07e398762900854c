"""PyTorch as it comes."""

import torch

from benchmarks import host
from benchmarks.runners._torch import TorchRunner


class Runner(TorchRunner):
    def compile(self) -> None:
        if self.job.dtype == "bf16":
            # Faster than autocast, which would convert the weights again at every call.
            self.model.to(torch.bfloat16)
            self.input_dtype = torch.bfloat16

    def details(self) -> dict:
        """Eager has no int8 for whole models, so it stands in that race as fp32."""
        if self.job.dtype != "bf16":
            return {"precision": "fp32"}
        return {"precision": "bf16" if host.has_bf16() else "bf16, emulated"}
