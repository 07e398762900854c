"""A fresh process that runs functions on request and does not outlive its parent."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def spawn(log: Path | None = None) -> ProcessPoolExecutor:
    """What the process prints goes to `log`, or to stderr: stdout is for results."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_set_up, initargs=(log,))


def _set_up(log: Path | None) -> None:
    if log is not None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)
