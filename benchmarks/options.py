"""The command-line options that the benchmarks share."""

import argparse
import platform
from collections.abc import Callable, Collection
from importlib.util import find_spec
from pathlib import Path

from benchmarks import host, source
from benchmarks.runners import RUNNERS


def add_common(parser: argparse.ArgumentParser, *, runners: str, dtype: str) -> None:
    parser.add_argument("--runners", type=_runners, default=runners, help=f"of {', '.join(RUNNERS)} ({runners})")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "int8"], default=dtype, help=f"the precision ({dtype})")
    add_threads_and_json(parser)
    parser.add_argument(
        "--cache",
        type=Path,
        metavar="FOLDER",
        default=Path(__file__).parents[1] / "build" / "benchmarks",
        help="where the peers' converted models are kept (build/benchmarks)",
    )


def add_threads_and_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, default=host.physical_cores(), help="(one a physical core)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")


def commit(text: str) -> str:
    try:
        return source.commit(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def names(known: Collection[str], sets: dict[str, list[str]]) -> Callable[[str], list[str]]:
    """A parser for a comma-separated list of names and of sets of names."""

    def parse(text: str) -> list[str]:
        chosen = [name for word in text.split(",") for name in sets.get(word, [word])]
        for name in chosen:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join([*known, *sets])}")
        return list(dict.fromkeys(chosen))

    return parse


def _runners(text: str) -> list[str]:
    # zentorch is built for x86 only.
    everywhere = [name for name in RUNNERS if name != "zentorch" or platform.machine() == "x86_64"]
    chosen = names(RUNNERS, {"all": everywhere})(text)
    for name in chosen:
        if find_spec(RUNNERS[name]) is None:
            raise argparse.ArgumentTypeError(f"{RUNNERS[name]} is not installed: `make bench` installs the peers")
    return chosen
