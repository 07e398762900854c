"""Real inputs that need no download, in two splits that share no photograph and no sentence."""

import functools
import random
import re
from importlib import resources
from pydoc_data.topics import topics
from typing import Literal

import numpy as np
import torch
from PIL import Image

Split = Literal["calibration", "evaluation"]

_SKIMAGE = ("skimage", "data")
_SKLEARN = ("sklearn", "datasets/images")
PHOTOGRAPHS = {
    "calibration": [
        (*_SKIMAGE, "astronaut.png"),
        (*_SKIMAGE, "rocket.jpg"),
        (*_SKIMAGE, "coins.png"),
        (*_SKIMAGE, "ihc.png"),
        (*_SKLEARN, "flower.jpg"),
    ],
    "evaluation": [
        (*_SKIMAGE, "chelsea.png"),
        (*_SKIMAGE, "coffee.png"),
        (*_SKIMAGE, "motorcycle_left.png"),
        (*_SKIMAGE, "camera.png"),
        (*_SKLEARN, "china.jpg"),
    ],
}


def crops(split: Split, count: int, size: int) -> torch.Tensor:
    """Seeded random square crops of the split's photographs, as `count x 3 x size x size` in 0..1."""
    photographs = [_photograph(*source) for source in PHOTOGRAPHS[split]]
    rng = random.Random(0)
    pixels = []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        side = round(min(photograph.size) * rng.uniform(0.4, 1.0))
        left, top = (rng.randint(0, extent - side) for extent in photograph.size)
        crop = photograph.resize((size, size), Image.Resampling.BICUBIC, box=(left, top, left + side, top + side))
        pixels.append(np.asarray(crop).transpose(2, 0, 1))
    return torch.from_numpy(np.stack(pixels)).contiguous() / 255


def sentences(split: Split) -> list[str]:
    """The split's half of the sentences in Python's language reference, in a seeded order."""
    return _all_sentences()[split == "evaluation" :: 2]


def paragraphs() -> list[str]:
    """Of Python's language reference, from headings of a few words to passages of several hundred."""
    return sorted({" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n")} - {""})


def _photograph(package: str, folder: str, name: str) -> Image.Image:
    with (resources.files(package) / folder / name).open("rb") as file:
        return Image.open(file).convert("RGB")


@functools.cache
def _all_sentences() -> list[str]:
    # Topics repeat one another, so a set is what keeps the splits apart.
    found = set()
    for paragraph in "\n\n".join(topics.values()).split("\n\n"):
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split())):
            is_prose = re.fullmatch(r"[A-Z][^=|*>]+\.", sentence)
            if is_prose and 6 <= len(sentence.split()) <= 40:
                found.add(sentence)
    shuffled = sorted(found)
    random.Random(0).shuffle(shuffled)
    return shuffled
