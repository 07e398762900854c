"""The harness itself, with real processes but without the peers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import race, worker
from benchmarks.__main__ import main
from benchmarks.contestant import Contestant
from benchmarks.runners import Job


def test_race_reports_torchweld_beside_eager(tmp_path, capsys):
    path = tmp_path / "results.json"
    status = main(
        ["--models", "unet", "--runners", "eager,torchweld", "--rounds", "2", "--batch", "2", "--json", str(path)]
    )
    assert status == 0
    data = json.loads(path.read_text())
    eager, ours = data["results"]
    assert (data["reference"], eager["speed"]) == ("eager", 1.0)
    assert (data["batch"], data["leads"], ours["scaling"]) == (2, {}, None)
    assert len(ours["round_seconds"]) == 2
    assert ours["error"] <= 1e-4
    assert ours["peak_memory_bytes"] > 2**20
    assert 0 < ours["details"]["native_share"] <= 1
    assert data["geometric_means"]["torchweld"] == pytest.approx(ours["speed"])
    assert data["cpu"] in capsys.readouterr().out


def test_scaling_sets_each_runner_against_itself_on_one_thread(monkeypatch, tmp_path):
    class Timed(Contestant):
        def start(self, inputs, cache):
            self.first_call_seconds = 0

        def ask(self, function, *args):
            seconds = {"eager": {1: 9.0, 4: 6.0}, "torchweld": {1: 4.0, 4: 1.0}}[self.job.runner][self.job.threads]
            return {worker.take_turn: seconds, worker.answer: [np.ones(1)]}.get(function)

    monkeypatch.setattr(race, "Contestant", Timed)
    monkeypatch.setattr(race, "eager_answer", lambda name, batch: ([], [np.ones(1)]))
    jobs = [Job(runner, "unet", "fp32", threads=4) for runner in ("eager", "torchweld")]
    results = race.race(jobs, 3, tmp_path, print, scaling=True)
    assert [(result.speed, result.scaling) for result in results] == [(1.0, 1.5), (6.0, 4.0)]


def test_a_failed_contestant_sits_out(tmp_path):
    with Contestant(Job("absent", "unet", "fp32", threads=1)) as contestant:
        contestant.start([], tmp_path)
        assert contestant.ask(worker.take_turn, 0) is None
    assert "No module named 'benchmarks.runners.absent'" in contestant.failure


def test_threads_that_keep_spinning_are_an_error(monkeypatch):
    monkeypatch.setattr(worker, "_QUIET_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(worker.time, "process_time", worker.time.perf_counter)
    with pytest.raises(RuntimeError, match="keep spinning"):
        worker.wait_until_quiet()


def test_a_peers_process_does_not_pay_for_torch():
    code = "import sys, benchmarks.worker, benchmarks.process, benchmarks.host; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True) == "False\n"


@pytest.mark.parametrize("flag", ["--models", "--runners", "--rounds", "--batch", "--threads"])
def test_bad_options_are_named(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([flag, "nonsense"])
    assert "'nonsense' is not" in capsys.readouterr().err
