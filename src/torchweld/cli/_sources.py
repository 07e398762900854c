"""Decides what the MODEL argument names."""

from importlib.util import find_spec
from pathlib import Path

from torchweld.cli._errors import InputError
from torchweld.cli._from_file import load_from_file
from torchweld.cli._from_saved import open_saved
from torchweld.cli._workload import Workload


def load(source: str, batch: int | None, length: int | None) -> Workload:
    path, colon, function = source.rpartition(":")
    if colon and path.endswith(".py"):
        if batch or length:
            raise InputError("--batch and --length are for Hugging Face models: a function makes its own inputs")
        return load_from_file(Path(path).expanduser(), function)

    if is_saved(source):
        return open_saved(Path(source), batch, length)

    _check_name_or_folder(source)
    if find_spec("transformers") is None:
        raise InputError(f"loading {source} needs transformers: pip install 'torchweld[hub]'")
    from torchweld.cli._from_hub import load_from_hub

    return load_from_hub(source, batch or 1, length)


def is_saved(source: str) -> bool:
    """Under any name, if it starts as a saved model does."""
    if source.endswith(".weld"):
        return not Path(source).is_dir()
    if not Path(source).is_file():
        return False
    with open(source, "rb") as file:
        return b'{"torchweld":' in file.read(64)


def _check_name_or_folder(source: str) -> None:
    path = Path(source)
    if not source:
        raise InputError("MODEL is empty")
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise InputError(f"{source} has no config.json, so it is not a Hugging Face model folder")
    elif source.endswith(".py"):
        raise InputError(f"name the function that builds the model, as in {source}:build")
    elif path.exists():
        raise InputError(
            f"{source} is a file: give a Hugging Face name, a model folder, file.py:function or a saved model"
        )
    elif path.is_absolute() or source.startswith((".", "~")) or source.count("/") > 1:
        raise InputError(f"no such folder: {source}")
