"""A server's life with worker processes. It runs as a script, so that a hang cannot take the suite with it."""

import multiprocessing
import threading

import torch
from torch import nn

import torchweld


@torch.no_grad()
def check(fast, model, rows):
    # A fork during another thread's draw would leave torch's own generator locked in the child.
    x = torch.randn(rows, 256, generator=torch.Generator())
    torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert torchweld.explain(fast).native_share > 0.99
    assert torch.get_num_threads() == 2


def in_worker(method, *arguments):
    worker = multiprocessing.get_context(method).Process(target=check, args=arguments, daemon=True)
    worker.start()
    worker.join(100)
    worker.kill()
    assert worker.exitcode == 0, f"a worker started by {method} ended with {worker.exitcode}"


def main():
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)).eval()
    fast = torchweld.optimize(model)
    check(fast, model, 300)
    in_worker("fork", fast, model, 300)
    check(fast, model, 301)

    done = threading.Event()

    def traffic():
        for rows in range(1, 1 << 20):
            if not done.is_set():
                check(fast, model, rows)

    thread = threading.Thread(target=traffic, daemon=True)
    thread.start()
    for _ in range(5):
        in_worker("fork", fast, model, 5000)
    done.set()
    thread.join()
    in_worker("spawn", fast, model, 200)


torch.set_num_threads(2)
if __name__ == "__main__":
    main()
