"""ONNX Runtime, with all of its graph optimizations."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime

from benchmarks.runners import BaseRunner


class Runner(BaseRunner):
    def compile(self) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = self.job.threads
        # Its threads still spin within a call, but not through the others' turns.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        path = self.job.converted / "model.onnx"
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def bind(self, inputs: list[np.ndarray]) -> Callable[[], object]:
        names = [declared.name for declared in self._session.get_inputs()]
        return partial(self._session.run, None, dict(zip(names, inputs, strict=True)))

    def details(self) -> dict:
        # The converter notes its choice in the model: the CPU provider has no bf16, and int8 has several modes.
        return {"precision": self._session.get_modelmeta().custom_metadata_map["precision"]}
