"""PyTorch as it comes."""

import torch

from benchmarks.runners._torch import TorchRunner


class Runner(TorchRunner):
    def compile(self) -> None:
        if self.job.dtype == "bf16":
            # Faster than autocast, which would convert the weights again at every call.
            self.model.to(torch.bfloat16)
            self.input_dtype = torch.bfloat16
