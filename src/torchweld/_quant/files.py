"""Reading the JSON files that users edit, and replacing a file in one step."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash

from .._system import replace_file

MAX_FILE_BYTES = 256 << 20


class RecipeError(ValueError):
    """A recipe or a calibration file is broken, or belongs to another model."""


def in_units(nbytes: int) -> str:
    """Rounded up, so that a size just over a limit does not look equal to it."""
    for power, unit in enumerate(("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")):
        if nbytes < 1 << 10 * (power + 1):
            return f"{math.ceil(10 * nbytes / (1 << 10 * power)) / 10:g} {unit}"
    return "over 1,000 PiB"


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    table: dict[str, object] = {}
    for key, value in pairs:
        if key in table:
            raise RecipeError(f"{key!r} stands twice in one object")
        table[key] = value
    return table


def read_json(path: str | os.PathLike[str]) -> Any:
    if (size := Path(path).stat().st_size) > MAX_FILE_BYTES:
        raise RecipeError(
            f"it is {in_units(size)}, over the limit of {in_units(MAX_FILE_BYTES)}: "
            "check that this is the right file, or calibrate the model's parts one by one"
        )
    try:
        return json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except RecipeError:
        raise
    except (ValueError, RecursionError) as error:
        raise RecipeError(f"it is not valid JSON: {error}") from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives an empty draft to fill. An older file at the path stays whole until the new one is on the disk."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"cannot write {os.fspath(path)}: it is not a regular file")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".torchweld-draft-") as folder:
        draft = Path(folder, target.name)
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        replace_file(draft, target)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def write_tensors(beside: str | os.PathLike[str], tensors: dict[str, torch.Tensor]) -> str:
    """Gives the file's name. That has a checksum in it, so an older recipe's file is never overwritten."""
    content = safetensors.torch.save(tensors)
    name = f"{Path(beside).stem}-{xxhash.xxh3_64_hexdigest(content)}.safetensors"
    with replacing(Path(beside).with_name(name)) as draft:
        draft.write_bytes(content)
    return name


def read_tensors(beside: str | os.PathLike[str], name: object) -> dict[str, torch.Tensor]:
    if not isinstance(name, str) or name != Path(name).name or not (path := Path(beside).parent / name).is_file():
        raise RecipeError(f'its "weights" are {name!r}, which is not a file beside it')
    content = path.read_bytes()
    if not name.endswith(f"-{xxhash.xxh3_64_hexdigest(content)}.safetensors"):
        raise RecipeError(f"{name} was altered: it does not have the checksum in its name")
    return safetensors.torch.load(content)
