"""Inductor with freezing and `max-autotune`, which times its own matrix kernels against the libraries'."""

import torch._inductor.config

from benchmarks.runners import inductor


class Runner(inductor.Runner):
    def compile(self) -> None:
        torch._inductor.config.max_autotune = True
        super().compile()
