"""Run by torchrun, this file is one of the two workers."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchweld


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 8, 3), nn.GELU(), nn.Flatten(), nn.LayerNorm(48), nn.Linear(48, 3))


def train(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for batch in torch.randn(4, 6, 2, 8, generator=torch.Generator().manual_seed(1)):
        (model(batch[rows]) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_two_processes_give_the_weights_of_one_on_the_joined_batch(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, "--nproc-per-node=2", __file__, tmp_path], check=True, timeout=300, env=environment)
    model = new_model()
    train(model, slice(None))
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict(), rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    fast = torchweld.optimize(new_model())
    train(DistributedDataParallel(fast), slice(dist.get_rank(), None, 2))
    report = torchweld.explain(fast)
    assert not report.fallbacks and any("convolution_backward" in step.operators for step in report.steps), report
    torch.save(fast.state_dict(), f"{sys.argv[1]}/{dist.get_rank()}.pt")
    dist.destroy_process_group()
