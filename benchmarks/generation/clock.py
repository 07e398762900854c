import time

import torch


class Clock(list):
    """A streamer that notes when each token comes. It gets the prompt first."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass
