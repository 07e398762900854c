"""Reading and writing the JSON files that users edit."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 256 << 20


class RecipeError(ValueError):
    """A recipe or a calibration file is broken, or belongs to another model."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise RecipeError(f"{key!r} stands twice in one object")
        table[key] = value
    return table


def read_json(path: str | os.PathLike[str]) -> Any:
    if Path(path).stat().st_size > MAX_FILE_BYTES:
        raise RecipeError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        return json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except RecipeError:
        raise
    except (ValueError, RecursionError) as error:
        raise RecipeError(f"it is not valid JSON: {error}") from None


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """An older file at the path stays whole until the new one is."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: there is no folder {target.parent}")
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(target)
