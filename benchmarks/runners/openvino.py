"""OpenVINO, tuned for latency."""

from collections.abc import Callable
from functools import partial

import numpy as np
import openvino

from benchmarks import host
from benchmarks.runners import BaseRunner


class Runner(BaseRunner):
    def compile(self) -> None:
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self.job.threads}
        if self.job.threads > host.physical_cores():
            settings["ENABLE_HYPER_THREADING"] = True
        core = openvino.Core()
        # Unasked, OpenVINO picks bf16 where it can. That is wrong for fp32, and its best for the rest of an int8 model.
        if self.job.dtype != "int8":
            # On AVX-512 without bf16 it would obey the hint by emulation, many times slower than its fp32.
            has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
            settings["INFERENCE_PRECISION_HINT"] = "bf16" if self.job.dtype == "bf16" and has_bf16 else "f32"
        self._model = core.compile_model(self.job.converted / "model.xml", "CPU", settings)
        self._request = self._model.create_infer_request()

    def bind(self, inputs: list[np.ndarray]) -> Callable[[], object]:
        return partial(self._request.infer, inputs, share_inputs=True, share_outputs=True)

    def to_arrays(self, outputs: object) -> list[np.ndarray]:
        return super().to_arrays(outputs.to_tuple())

    def details(self) -> dict:
        # A hint is only a hint, so ask the compiled graph what its contractions run in.
        layers = [operation.get_rt_info() for operation in self._model.get_runtime_model().get_ops()]
        contractions = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
        found = {
            layer["runtimePrecision"].astype(str) for layer in layers if layer["layerType"].astype(str) in contractions
        }
        names = {{"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8"}.get(name, name) for name in found}
        return {"precision": " + ".join(sorted(names))}
