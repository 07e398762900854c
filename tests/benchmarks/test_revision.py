"""The race against a revision, and the choice of the source that is measured."""

import subprocess
import sys
from concurrent.futures import Future

import pytest

from benchmarks import process, revision, source, worker
from benchmarks.metrics import WrongAnswer
from benchmarks.runners import Job


class Side:
    """Answers as a worker's process would."""

    def __init__(self, seconds, fallbacks=(), wrong=False):
        self.seconds, self.fallbacks, self.wrong = iter(seconds), list(fallbacks), wrong

    def submit(self, function, *args):
        future = Future()
        if function is worker.expect and self.wrong:
            future.set_exception(WrongAnswer("the first call gave a wrong answer"))
        elif function is worker.take_turn:
            future.set_result(next(self.seconds))
        else:
            future.set_result({"fallback_reasons": self.fallbacks})
        return future


@pytest.fixture
def race(monkeypatch, tmp_path):
    monkeypatch.setattr(revision, "eager_answer", lambda name, batch: ([], []))
    return lambda ours, baseline: revision.race(ours, baseline, Job("torchweld", "unet", "fp32", 1), 3, tmp_path)


def test_speed_is_the_median_ratio_and_only_new_fallbacks_are_listed(race):
    result = race(Side([1, 4, 10], ["sort", "topk"]), Side([2, 4, 30], ["sort", "cumsum"]))
    assert (result.speed, result.new_fallbacks) == (2, ["topk"])


def test_a_wrong_side_is_named_and_leaves_no_speed(race):
    result = race(Side([1] * 3), Side([1] * 3, wrong=True))
    assert result.speed is None and result.failure.startswith("the revision: WrongAnswer")


def test_a_process_imports_the_committed_source(tmp_path, monkeypatch):
    module = tmp_path / "repository/src/torchweld/__init__.py"
    module.parent.mkdir(parents=True)
    module.write_text("state = 'committed'")
    git = ["git", "-C", tmp_path / "repository", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    module.write_text("state = 'edited'")
    monkeypatch.setattr(source, "_CHECKOUT", tmp_path / "repository")
    with pytest.raises(ValueError, match="not a commit"):
        source.commit("nowhere")
    exported = source.export(source.commit("HEAD"), tmp_path / "exported")
    with process.spawn() as child:
        child.submit(source.use, exported).result()
        assert child.submit(eval, "__import__('torchweld').state").result() == "committed"


def test_the_source_cannot_change_once_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchweld", sys.modules.get("torchweld", sys))
    with pytest.raises(RuntimeError, match="already imported"):
        source.use(tmp_path)
