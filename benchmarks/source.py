"""Which torchweld is measured: the one on the path, or that of a git revision."""

import io
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

_CHECKOUT = Path(__file__).parents[1]


def _git(folder: Path, *arguments: str) -> bytes:
    return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=True).stdout


def current_revision() -> str:
    """The commit of the torchweld on the path, marked if its source has been edited since."""
    package = Path(find_spec("torchweld").origin).parent
    try:
        _git(package, "ls-files", "--error-unmatch", "__init__.py")
        commit = _git(package, "rev-parse", "--short", "HEAD").decode().strip()
        return f"{commit} with edits" if _git(package, "status", "--porcelain", ".") else commit
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def commit(revision: str) -> str:
    """The short name of a revision of this checkout."""
    try:
        name = _git(_CHECKOUT, "rev-parse", "--short", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except (OSError, subprocess.CalledProcessError):
        raise ValueError(f"{revision!r} is not a commit of {_CHECKOUT}") from None
    return name.decode().strip()


def export(revision: str, folder: Path) -> Path:
    """Writes the revision's source under `folder`, and gives the path to import it from."""
    with tarfile.open(fileobj=io.BytesIO(_git(_CHECKOUT, "archive", revision, "src"))) as archive:
        archive.extractall(folder, filter="data")
    return folder / "src"


def use(path: Path) -> None:
    """Makes this process import torchweld from `path`."""
    if "torchweld" in sys.modules:
        raise RuntimeError("torchweld is already imported, so the wrong revision would be measured")
    sys.path.insert(0, str(path))
