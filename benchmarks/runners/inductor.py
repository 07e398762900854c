"""`torch.compile` with freezing, which folds constants and packs the weights for oneDNN."""

import torch
import torch._inductor.config

from benchmarks.runners._torch import TorchRunner


class Runner(TorchRunner):
    def compile(self) -> None:
        # Dynamo reads this too, before the backend's own options apply.
        torch._inductor.config.freezing = True
        self.model = torch.compile(self.model, dynamic=False)

    def call(self, args: tuple, kwargs: dict) -> object:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=self.job.dtype == "bf16"):
            return self.model(*args, **kwargs)
