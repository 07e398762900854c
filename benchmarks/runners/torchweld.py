"""torchweld with its default settings."""

import torch

import torchweld
from benchmarks import models
from benchmarks.metrics import fallbacks_of
from benchmarks.runners import Job
from benchmarks.runners._torch import TorchRunner

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "int8": torch.int8}


class Runner(TorchRunner):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._calibration = None
        if job.dtype == "int8":
            self._calibration = models.calibration(job.model, job.batch)[: job.calibration_batches]

    def compile(self) -> None:
        self.model = torchweld.optimize(self.model, dtype=_DTYPES[self.job.dtype], calibration=self._calibration)

    def details(self) -> dict:
        with torch.inference_mode():
            report = torchweld.explain(self.model)
        layers = [step for step in report.steps if {"addmm", "mm", "convolution"} & set(step.operators)]
        return {
            "precision": " + ".join(sorted({step.precision for step in layers})),
            "isa": report.isa,
            "fallbacks": len(report.fallbacks),
            "fallback_reasons": fallbacks_of(report),
            "native_share": report.native_share,
        }
