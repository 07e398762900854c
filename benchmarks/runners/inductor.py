"""`torch.compile` with freezing, which folds constants and packs the weights for oneDNN. int8 is torchao's."""

import os
import sys

import torch
import torch._inductor.config

from benchmarks import host, models
from benchmarks.inputs import Batch, as_arguments
from benchmarks.runners import Job
from benchmarks.runners._torch import TorchRunner


class Runner(TorchRunner):
    backend = "inductor"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._calibration = models.calibration(job.model, job.batch) if job.dtype == "int8" else None
        # Emulated bf16 is slower than fp32. In int8, bf16 serves the layers that are not quantized.
        self._autocast = job.dtype != "fp32" and host.has_bf16()
        self._precision = "bf16" if self._autocast else "fp32"

    def compile(self) -> None:
        # Dynamo reads this too, before the backend's own options apply.
        torch._inductor.config.freezing = True
        if self._calibration:
            self._quantize(self._calibration)
        self.model = torch.compile(self.model, backend=self.backend, dynamic=False)

    @torch.no_grad()
    def _quantize(self, batches: list[Batch]) -> None:
        """Static for convolutional networks and dynamic for transformers, as PyTorch's guide for x86 advises."""
        sys.path.append(os.path.join(sys.prefix, "quantizer"))  # where `make bench` puts torchao
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
        from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

        is_dynamic = models.MODELS[self.job.model].is_transformer
        config = x86.get_default_x86_inductor_quantization_config(
            is_dynamic=is_dynamic, reduce_range=host.int8_saturates()
        )
        exported = torch.export.export(self.model, *as_arguments(batches[0])).module()
        observed = prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
        # Dynamic observers need one call only, to see the weights.
        for args, kwargs in map(as_arguments, batches[:1] if is_dynamic else batches):
            observed(*args, **kwargs)
        self.model = convert_pt2e(observed)
        # The quantizer may find no layer that it knows, as in a net of 1-D convolutions.
        if any(getattr(node.target, "namespace", None) == "quantized_decomposed" for node in self.model.graph.nodes):
            self._precision = "int8, dynamic" if is_dynamic else "int8, static"

    def call(self, args: tuple, kwargs: dict) -> object:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=self._autocast):
            return self.model(*args, **kwargs)

    def details(self) -> dict:
        return {"precision": self._precision}
