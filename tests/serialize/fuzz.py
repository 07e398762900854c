"""Loads damaged and forged copies of a file: `python -m tests.serialize.fuzz FILE FOLDER SEED ROUNDS`."""

import copy
import random
import resource
import signal
import sys
from collections import Counter
from pathlib import Path

import torchweld
from tests.serialize.forging import forge, parts_of

_SPARE_BYTES = 512 << 20
_SECONDS_A_FILE = 5  # of the processor's, so that a busy machine does not count
_ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 7, 1 << 31, 1 << 63, -(1 << 63), 10**400, 0.5, 1e308, float("nan")),
    *("", "item", "aten.from_file.default", "__class__", "\x1b[2J", "\ud800", [], {}, [[]], [0] * 1000),
    *({"value": 0}, {"size": 0}, {"input": 0}, {"tuple": []}, {"torch": "load"}, {"tensor": ["__model__", 0]}),
    *(["pow", 9, 1 << 40], ["floor_div", 1, 0], ["symbol", 0], ["ratio", 1, 0], ["min"]),
]


def damaged(content, rng):
    changed, at = bytearray(content), rng.randrange(rng.choice([16, 1000, len(content)]))
    match rng.randrange(4):
        case 0:
            changed[at] ^= 1 << rng.randrange(8)
        case 1:
            del changed[at:]
        case 2:
            del changed[at : at + rng.randint(1, 40)]
        case 3:
            changed[at:at] = rng.choice([b"9" * 30, b"[" * 5000, b"-", rng.randbytes(8)])
    return changed


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def forged(document, rng):
    document = copy.deepcopy(document)
    places = list(places_in(document))
    (container, key), (other, other_key) = rng.sample(places, 2)
    match rng.randrange(4):
        case 0:
            del container[key]
        case 1:
            container[key] = copy.deepcopy(other[other_key])
        case _:
            container[key] = rng.choice(_ODD_VALUES)
    return document


def main(source, folder, seed, rounds):
    rng, path, outcomes = random.Random(seed), folder / "fuzzed.weld", Counter()
    content, (document, tensors) = source.read_bytes(), parts_of(source)
    torchweld.load(source)
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for number in range(rounds):
        kind = "forged" if number % 3 else "damaged"
        forge(path, forged(document, rng), tensors) if number % 3 else path.write_bytes(damaged(content, rng))
        print("round", number, flush=True)
        signal.setitimer(signal.ITIMER_PROF, _SECONDS_A_FILE)  # which ends the process
        try:
            torchweld.load(path)
            outcomes[kind, "loaded"] += 1
        except torchweld.ModelFileError as error:
            assert str(error).startswith(str(path)) and str(error).isprintable() and "allocate" not in str(error), error
            outcomes[kind, "refused"] += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(outcomes)
    assert not outcomes["damaged", "loaded"] and outcomes["forged", "refused"] > outcomes["forged", "loaded"] > 0


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
