"""What the runners that call a torch module share."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks import models, tensors
from benchmarks.runners import BaseRunner, Job


class TorchRunner(BaseRunner):
    input_dtype = torch.float32

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        torch.set_num_threads(job.threads)
        self.model, _, kwargs = models.load(job.model, job.batch)
        self._keywords = list(kwargs)

    def bind(self, inputs: list[np.ndarray]) -> Callable[[], object]:
        values = [torch.from_numpy(array) for array in inputs]
        values = [value.to(self.input_dtype) if value.is_floating_point() else value for value in values]
        return partial(self.call, *tensors.to_arguments(values, self._keywords))

    def call(self, args: tuple, kwargs: dict) -> object:
        with torch.inference_mode():
            return self.model(*args, **kwargs)

    def to_arrays(self, outputs: object) -> list[np.ndarray]:
        return tensors.to_arrays(outputs)
