"""Compares random modules with eager, and prints each failure as a small program."""

import argparse
import faulthandler
import itertools
import logging
import sys
import time
from collections import Counter

from tests.fuzz.check import check
from tests.fuzz.generate import generate
from tests.fuzz.shrink import shrink


def report(seed, case, failure):
    """The smallest form of a failing case, as text."""

    def fails(smaller):
        found = check(smaller).failure
        return found is not None and found.kind == failure.kind

    case = shrink(case, fails)
    failure = check(case).failure or failure
    return f"# seed {seed}, {failure.kind}: {failure.detail}\n{case.source()}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.run", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--start", type=int, default=1000, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="only these")
    parser.add_argument("--without", nargs="+", default=(), metavar="TEXT", help="leave out lines with these texts")
    options = parser.parse_args()
    faulthandler.enable()
    logging.disable(logging.CRITICAL)  # Dynamo logs the errors that bad sizes cause
    started, counts = time.monotonic(), Counter()
    for seed in options.seeds or itertools.count(options.start):
        if time.monotonic() - started > 60 * options.minutes:
            break
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # so that a crash leaves its seed
        case = generate(seed, options.without)
        failure, kernels_ran, excuse = check(case)
        counts.update({"cases": 1, "ran kernels": int(kernels_ran), "failed": int(bool(failure))})
        counts.update([f"differed through {excuse} alone"] if excuse else [])
        if failure:
            print(report(seed, case, failure), flush=True)
    print(f"{(time.monotonic() - started) / 60:.1f} minutes:", ", ".join(f"{n} {what}" for what, n in counts.items()))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
