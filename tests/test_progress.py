"""Slow work shows on a terminal, and nowhere else."""

import os
import pty
import re
import subprocess
import sys
import time

import pytest

from torchweld import _progress
from torchweld._progress import Spent, working

PROGRAM = """
import os, torch, torchweld

class Slow(torch.nn.Linear):
    pass

def batches():
    for _ in range(2):
        yield torch.randn(8, 4)
        print("+", end="", flush=True)

def run():
    print("half a line", end="", flush=True)
    torchweld.optimize(Slow(4, 4).eval(), dtype=torch.int8, calibration=batches())
    print(" and its end", flush=True)

Slow.__name__ = "[red]Slow\\x1b[2J"
torchweld._progress._DELAY = 0.0
torchweld._progress._TICK = 0.01
run()
os.environ["TORCHWELD_PROGRESS"] = "0"
run()
del os.environ["TORCHWELD_PROGRESS"]
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
run()
"""


def _on_a_terminal(program):
    main, other = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([sys.executable, "-c", program], stdout=other, stderr=other, env=environment) as process:
        os.close(other)
        written = b""
        with open(main, "rb", buffering=0) as terminal, pytest.raises(OSError):  # which is how a terminal ends
            while True:
                written += terminal.read(1 << 16)
    assert process.returncode == 0, written
    return written.decode()


def test_it_is_drawn_beside_the_cursor_unless_it_is_switched_off_or_output_is_piped():
    shown, switched_off, piped = _on_a_terminal(PROGRAM).split("\r\n")
    assert re.search(r"\d s .*Calibrating 1: Capturing \[red\]Slow\\x1b\[2J", shown) and "\x1b[2J" not in shown
    assert re.sub("\x1b7.*?\x1b8", "", shown).replace("\x1b[K", "") == "half a line++ and its end"
    assert not re.search("\x1b8[^\x1b]", shown), "the program's text met a line that was not erased"
    assert (switched_off, piped) == ("half a line++ and its end", "")


def test_quick_work_draws_nothing(monkeypatch):
    written = []
    monkeypatch.setattr(_progress, "is_shown", lambda: True)
    monkeypatch.setattr(_progress, "_write", written.append)
    monkeypatch.setattr(_progress, "_DELAY", 1e6)
    with working("Quick"):
        time.sleep(3 * _progress._TICK)
    assert written == []


def test_each_second_counts_once_under_its_innermost_kind(monkeypatch):
    monkeypatch.setattr(_progress.time, "perf_counter", iter(range(100)).__next__)
    with working("", "outer", spent := Spent()), working("untimed"), working("", "inner"):
        pass
    assert spent == {"inner": 1, "outer": 3}
