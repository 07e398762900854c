"""Many callers, many models, any number of threads, and Ctrl-C."""

import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same, assert_same_call
from tests.serving import tiny
from torchweld._backends.native import engine


def _mlp(width=64):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, width)).eval()


def test_eight_threads_share_two_models_from_their_first_calls():
    bert, mlp = tiny.bert(), _mlp()
    fast = {model: torchweld.optimize(model) for model in (bert, mlp)}
    calls = [
        (bert, tiny.tokens(1 + index % 3, 2 + index % 11))
        if index % 2
        else (mlp, {"input": torch.randn(index + 1, 64)})
        for index in range(160)
    ]
    start = threading.Barrier(8)

    @torch.no_grad()
    def serve(share):
        start.wait()
        return [fast[model](**inputs) for model, inputs in share]

    shares = [calls[20 * index : 20 * index + 20][:: 1 if index % 2 else -1] for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for share, answers in zip(shares, list(pool.map(serve, shares))):
            assert_same(answers, [model(**inputs) for model, inputs in share])
    for each in fast.values():
        assert_only_kernels_ran(each)
        assert torchweld.explain(each).captures == 1


def test_python_runs_while_kernels_do():
    fast, x = torchweld.optimize(_mlp(512)), torch.randn(512, 512)
    fast(x)
    go, seen = threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and seen.append(sys._current_frames()[caller].f_code.co_name))
    caller, interval = threading.get_ident(), sys.getswitchinterval()
    program = next(iter(fast.forward.compiled()[0].latest.executable.plans.values())).program
    run = program._run_native

    def in_kernels(*arguments):
        go.set()
        for _ in range(200):
            if not seen:
                run(*arguments)

    program._run_native = in_kernels
    sys.setswitchinterval(1000)  # so the other thread runs only when the GIL is given up
    try:
        other.start()
        fast(x)
        other.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == ["in_kernels"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_are_bit_equal_at_any_thread_count(dtype):
    image = nn.Sequential(nn.Conv2d(3, 32, 3), nn.GroupNorm(4, 32), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1))
    for model, inputs in ((tiny.bert(), tiny.tokens(3, 90)), (image.eval(), {"input": torch.randn(2, 3, 40, 40)})):
        fast, answers = torchweld.optimize(model, dtype=dtype), []
        for threads in (1, 2, 3, 17):
            torch.set_num_threads(threads)
            answers.append(fast(**inputs)[0])
        assert all(torch.equal(answer, answers[0]) for answer in answers)
        assert_only_kernels_ran(fast)


def test_an_idle_model_uses_no_cpu():
    torch.set_num_threads(2)
    fast = torchweld.optimize(_mlp(256))
    fast(torch.randn(256, 256))
    time.sleep(0.3)  # OpenMP's threads spin for a moment
    used = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - used < 0.05


@pytest.fixture
def ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_during_a_capture(presses):
    pending = iter([presses])
    press = lambda: [signal.raise_signal(signal.SIGINT) for _ in range(next(pending, 0))]  # noqa: E731
    model = _mlp()
    fast = torchweld.optimize(model)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        gelu = nn.functional.gelu
        patch.setattr(nn.functional, "gelu", lambda *args, **kwargs: (press(), gelu(*args, **kwargs))[1])
        fast(torch.randn(2, 64))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same_call(fast, model, torch.randn(2, 64))
    assert_only_kernels_ran(fast)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_while_planning(monkeypatch):
    model = _mlp()
    fast, plan, steps = torchweld.optimize(model), engine.plan, iter(range(100))

    def interrupted(planner, node):
        if next(steps) == 1:
            signal.raise_signal(signal.SIGINT)
        return plan(planner, node)

    monkeypatch.setattr(engine, "plan", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fast(torch.randn(2, 64))
    assert_same_call(fast, model, torch.randn(2, 64))
    assert_only_kernels_ran(fast)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_at_any_moment_of_a_stream_of_calls():
    model = _mlp()
    fast = torchweld.optimize(model)
    fast(torch.randn(2, 64))
    interruptions = 0
    for attempt in range(20):
        timer = threading.Timer(0.0007 * attempt, signal.raise_signal, [signal.SIGINT])
        try:
            timer.start()
            while timer.is_alive():
                fast(torch.randn(random.randrange(1, 300), 64))
            timer.join()
        except KeyboardInterrupt:
            interruptions += 1
        timer.join()
        with ThreadPoolExecutor(1) as pool:  # which a lock that was left held would stop
            pool.submit(torch.no_grad()(assert_same_call), fast, model, torch.randn(300 + attempt, 64)).result(60)
    assert interruptions >= 15  # Python drops one that arrives in a callback of the garbage collector
    assert_only_kernels_ran(fast)
