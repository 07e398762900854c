"""The forward of a sentence-transformers model, which gives only what the method in progress will read."""

from __future__ import annotations

import threading
from typing import Any

from torch import nn

from .._integrations import sentences
from . import hooks
from .clone import STAND_IN
from .drivers import Driver
from .forward import Forward


class _Thread(threading.local):
    model: nn.Module | None = None  # whose job's method is running


_thread = _Thread()


class JobForward(Forward):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        job = sentences.job_of(self.module) if _thread.model is self.module else None
        if job and len(args) == 1 and not hooks.has_effects(self.module) and vars(self.module)["forward"] is self:
            kwargs = kwargs | {sentences.ONLY: job.result}
        if sentences.ONLY in kwargs and len(args) == 1:
            args = (sentences.without_unread(self.module, args[0]),)
        return super().__call__(*args, **kwargs)


class JobDriver(Driver):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        job, outer = sentences.job_of(self.module), _thread.model
        _thread.model = self.module if job and sentences.reads_only_result(job, args, kwargs) else None
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _thread.model = outer


def compiled_job(fast: nn.Module) -> sentences.Job | None:
    """Of an optimized model."""
    return sentences.job_of(fast) if isinstance(vars(fast).get(STAND_IN), JobForward) else None
