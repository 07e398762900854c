"""Parses the command line, runs the command and prints what it found."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import metadata

from torchweld import ModelFileError
from torchweld._serialize.format.document import PRECISIONS
from torchweld.cli import _commands, _info, _terminal
from torchweld.cli._errors import InputError, WrongAnswerError

_MODEL_HELP = (
    "a Hugging Face name, a local model folder, a saved model, or file.py:function, "
    "where the function returns (model, args) or (model, args, kwargs)"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `torchweld` command and returns its exit status."""
    options = _parser().parse_args(argv)
    try:
        # What the model prints must not end up in the results.
        with redirect_stdout(sys.stderr):
            data, printable = options.command(options)
    except (InputError, ModelFileError, WrongAnswerError) as error:
        print("torchweld: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if options.json:
        print(json.dumps(data, indent=2))
    else:
        _terminal.console().print(printable)
    return 0


def _parser() -> argparse.ArgumentParser:
    printing = argparse.ArgumentParser(add_help=False)
    printing.add_argument("--json", action="store_true", help="print the results as JSON")
    shared = argparse.ArgumentParser(add_help=False, parents=[printing])
    shared.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    shared.add_argument("--batch", type=_positive, metavar="N", help="the batch size of the example input (default: 1)")
    shared.add_argument(
        "--length",
        type=_positive,
        metavar="N",
        help="its tokens, audio samples or frames, or an image's side (default: 128 tokens, or from the config)",
    )
    shared.add_argument("--threads", type=_positive, metavar="N", help="default: torch's own choice")
    shared.add_argument("--dtype", choices=list(PRECISIONS), help="torchweld's precision (default: fp32)")

    parser = argparse.ArgumentParser(prog="torchweld", description="Tries torchweld on a model, or saves one.")
    parser.add_argument("--version", action="version", version=f"torchweld {metadata.version('torchweld')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench = commands.add_parser("bench", parents=[shared], help="compare speed and answers with eager")
    bench.add_argument("--rounds", type=_positive, default=10, metavar="N", help="turns for each side (default: 10)")
    bench.set_defaults(command=_commands.bench)
    explain = commands.add_parser("explain", parents=[shared], help="show what ran where, and why")
    explain.add_argument("--full", action="store_true", help="print every step too")
    explain.add_argument("--html", metavar="FILE", help="write the report as one page, with charts")
    explain.set_defaults(command=_commands.explain)
    save = commands.add_parser("compile", parents=[shared], help="write a saved model, for torchweld.load")
    save.add_argument("-o", "--output", required=True, metavar="FILE", help="such as model.weld")
    save.set_defaults(command=_commands.compile_model)
    info = commands.add_parser("info", parents=[printing], help="show the CPU, the versions and the cache")
    info.set_defaults(command=_info.info)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
