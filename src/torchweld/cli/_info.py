"""`info`: the machine, the versions and the cache."""

import argparse
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from torchweld import _system
from torchweld._codegen import cache
from torchweld._codegen.isa import ISAS, select_isa
from torchweld._serialize import packed
from torchweld._serialize.format import container
from torchweld.cli._errors import InputError

_PACKAGES = ("torchweld", "torch", "llvmlite", "safetensors")


def info(options: argparse.Namespace) -> tuple[dict[str, Any], RenderableType]:
    try:
        isa = select_isa()
    except ValueError as error:
        raise InputError(str(error)) from None
    usable = [name for name, row in ISAS.items() if row.on_host]
    versions = {name: metadata.version(name) for name in _PACKAGES}
    versions["torch"] = str(torch.__version__)  # which names the build, as its wheel's version may not
    versions |= {"llvm": ".".join(map(str, llvm.llvm_version_info)), "python": platform.python_version()}
    caches = {"kernels": _usage(cache.folder(), cache.MAX_BYTES), "weights": _usage(packed.folder(), packed.MAX_BYTES)}
    data = {
        "cpu": _cpu_name(),
        "threads": torch.get_num_threads(),
        "isa": isa.name if isa else None,
        "isas": usable,
        "versions": versions,
        "file_format": container.VERSION,
        "cache": caches,
    }
    rows = {
        "CPU": data["cpu"],
        "threads": data["threads"],
        "instruction set": f"{isa.name} (of {', '.join(usable)})" if isa else "none, so models run in ATen",
        **versions,
        "file format": container.VERSION,
        **{f"cache of {name}": _usage_text(usage) for name, usage in caches.items()},
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        table.add_row(label, Text(str(value)))
    return data, table


def _cpu_name() -> str:
    return _system.cpu_name() or f"{platform.machine()} {llvm.get_host_cpu_name()}"


def _usage(folder: Path, limit: int) -> dict[str, Any]:
    try:
        cache.private(folder)
        problem = None if os.access(folder, os.W_OK) else "it is read-only"
    except OSError as error:
        problem = f"it is not used: {error}"
    size = sum(status.st_size for status in cache.files_in(folder).values())
    return {"folder": str(folder), "bytes": size, "limit": limit, "problem": problem}


def _usage_text(usage: dict[str, Any]) -> str:
    text = f"{usage['folder']}, {usage['bytes'] / 2**20:.1f} of {usage['limit'] >> 20} MiB"
    return f"{text} ({usage['problem']})" if usage["problem"] else text
