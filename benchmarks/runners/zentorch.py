"""AMD's backend for `torch.compile`, with the settings of the ZenDNN user guide: freezing, and its latency kernels."""

import importlib
import os

from benchmarks.runners import Job, inductor


class Runner(inductor.Runner):
    backend = "zentorch"

    def __init__(self, job: Job) -> None:
        os.environ.setdefault("ZENDNNL_MATMUL_ALGO", "1")
        self._zentorch = importlib.import_module("zentorch")  # registers the backend
        super().__init__(job)

    def details(self) -> dict:
        """Without AVX-512 with bf16, zentorch leaves out its own operators and hands the graph to Inductor."""
        note = "" if self._zentorch._C.is_avx512_supported() else ", without ZenDNN"
        return {"precision": super().details()["precision"] + note}
