"""Kernels that wait for LLVM. A long queue starts worker processes, since llvmlite compiles on one thread at a time.

Workers only save time. Whoever needs a kernel that no worker is compiling compiles it.
"""

from __future__ import annotations

import _thread
import logging
import pickle
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from .. import _system
from . import object_code
from .object_code import Target

_MOST_WORKERS = 4
_WORTH_A_WORKER = 80_000  # characters of IR, which take a few times as long as a worker's start
_PATIENCE = 3.0  # seconds, for a worker that has been stopped or starved
_RUN_FILE = "import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2], run_name='__main__')"
_log = logging.getLogger("torchweld")


@dataclass(eq=False)
class Job:
    text: str
    target: Target
    code: bytes | None = None


def _size(jobs: list[Job]) -> int:
    return sum(len(job.text) for job in jobs)


def _most_workers() -> int:
    """In a frozen or an embedded Python, the executable is the application."""
    is_python = Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False)
    return min(_system.thread_count() - 1, _MOST_WORKERS) if is_python and _system.is_on("TORCHWELD_WORKERS") else 0


def _start_worker() -> subprocess.Popen[bytes]:
    """It is isolated from the user's modules, folder and start-up files, and from the terminal's Ctrl-C."""
    paths = Path(llvmlite.__file__).parent.parent, object_code.__file__
    command = [sys.executable, "-I", "-S", "-B", "-c", _RUN_FILE, *map(str, paths)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, **_system.OWN_PROCESS_GROUP)


class CompileQueue:
    def __init__(self) -> None:
        self._has_failed = False
        self.restart()

    def restart(self) -> None:
        """A forked child has none of the workers."""
        self._changed = threading.Condition()
        self._waiting: list[Job] = []  # the largest is last, and goes first
        self._with_workers: set[Job] = set()
        self.workers = 0

    def submit(self, text: str, target: Target) -> Job:
        job = Job(text, target)
        with self._changed:
            self._waiting.append(job)
            self._waiting.sort(key=lambda each: len(each.text))
            wanted = _size(self._waiting) // _WORTH_A_WORKER
            if self.workers < wanted and self.workers < _most_workers() and not self._has_failed:
                try:
                    # Unknown to `threading`, since it must not count as a thread that may draw random numbers.
                    _thread.start_new_thread(self._run_worker, ())
                    self.workers += 1
                except RuntimeError as error:
                    self._give_up(error)
        return job

    def result(self, job: Job) -> bytes:
        """One thread calls this at a time. While a worker has the job, it compiles others."""
        while job.code is None:
            with self._changed:
                if not self._waiting:
                    self._changed.wait_for(lambda: job not in self._with_workers, _PATIENCE)
                own = self._waiting[-1] if self._waiting and job in self._with_workers else job
                if own in self._waiting:
                    self._waiting.remove(own)
            if own.code is None:
                own.code = object_code.object_code(own.text, own.target)
        return job.code

    def _run_worker(self) -> None:
        _system.survive_broken_pipes()
        try:
            with _start_worker() as worker:
                try:
                    self._feed(worker)
                finally:
                    worker.kill()  # a forked child may hold its input open
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self._give_up(error)
        finally:
            with self._changed:
                self.workers -= 1

    def _feed(self, worker: Any) -> None:
        if pickle.load(worker.stdout) != llvm.llvm_version_info:
            raise OSError("it found another LLVM")
        while jobs := self._take_some():
            try:
                pickle.dump([(job.text, job.target) for job in jobs], worker.stdin)
                worker.stdin.flush()
                for job, code in zip(jobs, pickle.load(worker.stdout), strict=True):
                    job.code = code
            finally:
                with self._changed:
                    self._with_workers.difference_update(jobs)
                    self._changed.notify_all()

    def _take_some(self) -> list[Job]:
        """Each exchange waits for the GIL, so a long queue goes in batches. They shrink, and all end together."""
        jobs: list[Job] = []
        with self._changed:
            while self._waiting and _size(jobs) < min(_size(self._waiting) / (2 + 2 * self.workers), _WORTH_A_WORKER):
                jobs.append(self._waiting.pop())
            self._with_workers.update(jobs)
        return jobs

    def _give_up(self, error: Exception) -> None:
        self._has_failed = True
        _log.info("kernels are compiled in this process alone, since a worker failed: %r", error)
