"""A user's program on a pretended Windows or macOS: `python other_system.py SYSTEM SAVED_MODEL`."""

import contextlib
import ctypes
import importlib
import io
import mmap
import os
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

# These choose their own code and libraries by the system, so they come before the pretence.
import llvmlite.binding  # noqa: F401
import platformdirs  # noqa: F401
import rich.progress  # noqa: F401
import safetensors.torch  # noqa: F401
import torch
import torch._dynamo.backends.common
from torch import nn

ONLY_ON_LINUX = {
    os: "sched_getaffinity sched_setaffinity posix_fadvise posix_fallocate memfd_create O_TMPFILE O_PATH fdatasync",
    mmap: "MADV_HUGEPAGE MAP_POPULATE",
}
ONLY_ON_POSIX = {
    os: "register_at_fork fork geteuid getuid getegid getgid pread preadv pwrite pwritev sysconf statvfs "
    "sched_yield getloadavg O_NONBLOCK O_NOFOLLOW O_CLOEXEC O_DIRECTORY",
    mmap: "MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS MAP_ANON PROT_READ PROT_WRITE MADV_DONTNEED",
    signal: "SIGKILL SIGALRM SIGUSR1 SIGBUS pthread_sigmask setitimer alarm",
    time: "CLOCK_MONOTONIC clock_gettime clock_gettime_ns",
}


def pretend(system):
    for table in (ONLY_ON_LINUX, ONLY_ON_POSIX) if system == "win32" else (ONLY_ON_LINUX,):
        for module, names in table.items():
            for name in names.split():
                vars(module).pop(name, None)
    if system == "win32":
        sys.modules.update(dict.fromkeys(("resource", "fcntl", "pwd", "grp", "termios")))
        # shutil chose at import how to delete a folder, and Windows has no descriptors for folders.
        os.supports_dir_fd.clear()
        importlib.reload(shutil)
    sys.platform = system

    def refuse(event, args):
        is_c_library = event == "ctypes.dlopen" and (args[0] is None or "libc." in str(args[0]))
        if is_c_library or (event == "open" and str(args[0]).startswith(("/proc/", "/sys/"))):
            raise FileNotFoundError(f"{system} has no {args[0]}")

    sys.addaudithook(refuse)
    with contextlib.suppress(FileNotFoundError):
        ctypes.CDLL(None)
        sys.exit("the pretence does not hold")


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)).eval(), (
        torch.rand(2, 3, 4, 4),
    )


def use_torchweld(saved):
    import torchweld
    from torchweld import cli, ipex, ops

    model, (x,) = build()
    expected = model(x)
    for options in ({}, {"dtype": torch.bfloat16}, {"dtype": torch.int8, "calibration": [x]}):
        fast = torchweld.optimize(model, **options)
        torchweld.warmup(fast, [x])
        torchweld.refresh(fast)
        assert torch.equal(fast(x), expected) and torchweld.explain(fast).isa == "none"
    fast.train()(x).sum().backward()
    assert model[0].weight.grad.any()
    assert torch.equal(torch.compile(model, backend="torchweld")(x), expected)

    with torch.no_grad():
        torch.testing.assert_close(torchweld.load(saved)(x), expected)
        torchweld.save(torchweld.load(saved), saved.with_name("again.weld"))
        torch.testing.assert_close(torchweld.load(saved.with_name("again.weld"))(x), expected)
        v, g = torch.randn(3, 4), torch.rand(3, 1)
        torch.testing.assert_close(ops.weight_norm(v, g, 0), torch._weight_norm(v, g, 0))
        model.to(ipex.DEVICE)
        for module in (model, ipex.jit.script(model)):
            torch.testing.assert_close(module(x.to(ipex.DEVICE)).cpu(), expected)
            conf = ipex.AmpConf(torch.int8)
            with ipex.AutoMixPrecision(conf, "calibration"):
                module(x.to(ipex.DEVICE))
            for mixed in (conf, ipex.AmpConf(torch.bfloat16)):
                with ipex.AutoMixPrecision(mixed):
                    torch.testing.assert_close(module(x.to(ipex.DEVICE)).cpu(), expected, rtol=0, atol=0.05)

    source = f"{__file__}:build"
    for command in (["info"], ["explain", source], ["bench", str(saved), "--rounds", "1"]):
        assert cli.main(command) == 0
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert cli.main(["compile", source, "-o", str(saved.with_name("new.weld"))]) == 1
    assert "Linux" in errors.getvalue(), errors.getvalue()


if __name__ == "__main__":
    pretend(sys.argv[1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        use_torchweld(Path(sys.argv[2]))
    messages = [str(warning.message) for warning in caught if warning.category is not DeprecationWarning]
    assert len(messages) == 1 and "Linux" in messages[0], messages
