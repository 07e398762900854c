"""A saved model's start, in a process that has imported nothing but torchweld."""

import os
import time
from pathlib import Path

import torch

import torchweld
from benchmarks.generation.clock import Clock


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def start(path: str, threads: int, cache: str, prompt: int, reply: int) -> tuple[float, float, float]:
    """The seconds from `load` to the first token and to the third, and the growth in memory over the file's size."""
    os.environ["TORCHWELD_CACHE"] = cache
    torch.set_num_threads(threads)
    tokens, clock, before = torch.arange(prompt)[None] + 100, Clock(), _resident_bytes()
    began = time.perf_counter()
    model = torchweld.load(path)
    model.generate(tokens, max_new_tokens=reply, min_new_tokens=reply, streamer=clock)
    return clock[1] - began, clock[3] - began, (_resident_bytes() - before) / os.path.getsize(path)
