"""The import, the optional install and the launcher, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchweld.ipex import launcher

COMPAT = Path(__file__).parents[2] / "compat"
FIRST_USES = {
    "to": "x = torch.ones(2).to('dpcpp')",
    "factory": "x = torch.ones(2, device=torch.device('dpcpp:0'))",
    "load": "torch.save(torch.ones(2), 'x.pt'); x = torch.load('x.pt', map_location='dpcpp')",
    "storage": "x = torch.ones(2, device=torch.UntypedStorage(8, device='dpcpp').device)",
    "module": "x = torch.nn.LayerNorm(2).to(ipex.DEVICE).weight; torch.Generator('dpcpp')",
}
LAZY = """
import os, sys, torch

def parts():
    tables = torch.nn.Module, torch.Tensor, torch.UntypedStorage, torch.device, torch._TorchCompileInductorWrapper
    names = "to", "data_ptr", "copy_", "__eq__", "__call__"
    found = [vars(table).get(name) for table in tables for name in names]
    return [torch.Generator, torch.autograd.Variable._execution_engine, *found]

before = parts()
import intel_extension_for_pytorch as ipex
import intel_extension_for_pytorch.quantization._configs as configs
import torchweld.ipex.quantization._configs
assert ipex is torchweld.ipex and configs is torchweld.ipex.quantization._configs
for use in sys.argv[1:]:
    if not os.fork():
        exec(use)
        assert (x + x).tolist() == [2, 2] and x.device == torch.device("dpcpp") and parts() != before
        os._exit(0)
    assert not os.wait()[1], use
model = ipex.optimize(torch.nn.Linear(2, 2))
model(torch.ones(1, 2)).sum().backward()
assert parts() == before and not torch._C._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", "PrivateUse1")
"""


def _run(*command, folders=(COMPAT,)):
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return subprocess.run(command, capture_output=True, text=True, env=environment | {"PYTHONPATH": path}, timeout=300)


def test_torch_is_patched_for_the_device_at_its_first_use_of_any_kind():
    done = _run(sys.executable, "-c", LAZY, *FIRST_USES.values())
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("place", ["same", "later"])
def test_a_real_ipex_is_never_shadowed(place, tmp_path):
    (real := tmp_path / place / "intel_extension_for_pytorch").mkdir(parents=True)
    (real / "__init__.py").write_text("from .version import name")
    (real / "version.py").write_text("name = 'real'")
    (tmp_path / "same").mkdir(exist_ok=True)
    (tmp_path / "same" / f"{real.name}.py").write_text((COMPAT / f"{real.name}.py").read_text())
    program = "import intel_extension_for_pytorch as ipex; print(ipex.name)"
    done = _run(sys.executable, "-c", program, folders=(tmp_path / "same", tmp_path / "later"))
    assert done.stdout == "real\n", done.stderr


PROGRAM = """
import json, os, sys, torch
import intel_extension_for_pytorch as ipex, torchweld

original, x = torch.nn.Linear(4, 4).eval(), torch.rand(3, 4)
model = ipex.optimize(original)
torch.testing.assert_close(model(x), original(x))
cores = sorted(os.sched_getaffinity(0))
found = cores, torch.get_num_threads(), sys.argv[1:], torchweld.explain(model).native_share
os.write(1, f"{json.dumps(found)}\\n".encode())
sys.exit(3 * (cores == [int(sys.argv[1])]))
"""


def test_the_installed_ipexrun_starts_instances_on_their_own_cores(tmp_path):
    offline = "--no-index", "--no-build-isolation", "--target", tmp_path / "site"
    done = _run(sys.executable, "-m", "pip", "install", *offline, COMPAT)
    assert done.returncode == 0, done.stderr
    Path("program.py").write_text(PROGRAM)
    cores = sorted(os.sched_getaffinity(0))[:2]
    flags = ["--ninstances", str(len(cores)), "--cores-list", ",".join(map(str, cores)), "--memory-allocator=default"]
    arguments = [str(cores[-1]), "--ninstances", "a b"]
    done = _run(tmp_path / "site/bin/ipexrun", *flags, "program.py", *arguments, folders=[tmp_path / "site"])
    found = sorted(map(json.loads, done.stdout.splitlines()))
    assert found == [[[core], 1, arguments, 1.0] for core in cores], done.stderr
    assert done.returncode == 3


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", (range(16), 16)),
        ("--ninstances 3", (range(15), 5)),
        ("--ncores_per_instance 6", (range(12), 6)),
        ("--ninstances 1 --ncores-per-instance 2 --cores-list 4-7,9", ([4, 5], 2)),
        ("--nodes-list 1 --omp-runtime intel", (range(8, 16), 8)),
        ("--latency-mode", (range(16), 4)),
        ("--latency-mode --cores-list 0-1", (range(2), 2)),
        ("--throughput-mode", (range(16), 8)),
        ("--ninstances 17", "do not fit"),
        ("--nodes-list 2", "NUMA nodes are 0 to 1"),
        ("--cores-list 16", "may not use"),
    ],
)
def test_how_the_flags_share_out_the_cores(flags, wanted, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    options, nodes = launcher._parser().parse_args([*flags.split(), "program.py"]), [range(8), range(8, 16)]
    if isinstance(wanted, str):
        with pytest.raises(ValueError, match=wanted):
            launcher._instances(options, nodes)
    else:
        assert launcher._instances(options, nodes) == (list(wanted[0]), wanted[1])
