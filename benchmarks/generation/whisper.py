"""Races Whisper in int8 against CTranslate2, on a reader's voice and on espeak-ng's. Both decode greedily."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io.wavfile
import scipy.signal
import torch
import transformers

import torchweld
from benchmarks import host, options, output, process
from benchmarks.metrics import fallbacks_of

_NAME, _RATE = "openai/whisper-base", 16_000
_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
_TEXTS = [
    "Good morning. The train to the coast leaves at nine, and it stops at every station on the way.",
    "Please put the flour, the butter and two eggs in a large bowl. Then mix them well, and let the dough rest in a "
    "cool place for an hour before you bake it.",
    "The weather will be cold and wet in the north, with strong winds in the evening. In the south it will stay dry, "
    "and there may be some sun in the afternoon. Tomorrow the rain will reach the whole country.",
]
_RECORDINGS = Path("/usr/share/pocketsphinx/test/data/librivox")  # from LibriVox, in the public domain


class _Side(NamedTuple):
    transcribe: Callable[[np.ndarray], list[int]]
    model: object


_held: list[_Side] = []


def _spoken(text: str, path: Path) -> Path:
    subprocess.run(["espeak-ng", "-s", "150", "-w", path, text], check=True)
    return path


def _features(path: Path) -> np.ndarray:
    rate, samples = scipy.io.wavfile.read(path)
    extract = transformers.AutoFeatureExtractor.from_pretrained(_NAME)
    found = extract(scipy.signal.resample_poly(samples / 32768, _RATE, rate), sampling_rate=_RATE)
    return np.ascontiguousarray(found.input_features, np.float32)


def start_torchweld(threads: int, _: str) -> None:
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(_NAME, dtype=torch.float32)
    fast = torchweld.optimize(model, dtype=torch.int8)
    _held.append(_Side(lambda features: fast.generate(torch.from_numpy(features), language="en")[0].tolist(), fast))


def fallbacks() -> list[str]:
    return fallbacks_of(torchweld.explain(_held[0].model))


def start_ctranslate2(threads: int, folder: str) -> None:
    import ctranslate2

    converted = ctranslate2.converters.TransformersConverter(_NAME).convert(f"{folder}/model", quantization="int8")
    model = ctranslate2.models.Whisper(converted, compute_type="int8", intra_threads=threads)

    def transcribe(features: np.ndarray) -> list[int]:
        return model.generate(ctranslate2.StorageView.from_array(features), [_PROMPT], beam_size=1)[0].sequences_ids[0]

    _held.append(_Side(transcribe, model))


def transcribe(clips: list[np.ndarray]) -> tuple[float, list[list[int]]]:
    began = time.perf_counter()
    tokens = list(map(_held[0].transcribe, clips))
    return time.perf_counter() - began, tokens


def _agreement(texts: list[str], others: list[str]) -> str:
    return f"{sum(a == b for a, b in zip(texts, others))} of {len(texts)}"


def _race(sides: tuple[Executor, Executor], clips: list[np.ndarray], rounds: int) -> dict[str, str]:
    from benchmarks.generation import whisper  # under a name that the other processes can import

    _, *turns = ([side.submit(whisper.transcribe, clips).result() for side in sides] for _ in range(rounds + 1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(_NAME)
    texts = [tokenizer.batch_decode(tokens, skip_special_tokens=True) for _, tokens in turns[-1]]
    exact = transformers.WhisperForConditionalGeneration.from_pretrained(_NAME, dtype=torch.float32)
    tokens = [exact.generate(torch.from_numpy(clip), language="en")[0] for clip in clips]
    unrounded = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    for name, side in zip(("torchweld", "CTranslate2", "fp32"), (*texts, unrounded)):
        print(name, *side, sep="\n")
    pairs = [[len(clips) / seconds for seconds, _ in turn] for turn in turns]
    mine, peers = map(statistics.median, zip(*pairs))
    return {
        "torchweld, clips/s": output.rounded(mine),
        "CTranslate2, clips/s": output.rounded(peers),
        "Ratio": output.rounded(statistics.median(a / b for a, b in pairs)),
        "Clips with the same text": _agreement(*texts),
        "torchweld's as in fp32": _agreement(texts[0], unrounded),
        "CTranslate2's as in fp32": _agreement(texts[1], unrounded),
    }


def main(argv: list[str] | None = None) -> int:
    from benchmarks.generation import whisper

    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation.whisper", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side takes (5)")
    options.add_threads_and_json(parser)
    args = parser.parse_args(argv)
    if not _RECORDINGS.is_dir() or not shutil.which("espeak-ng"):
        parser.error("the clips come from Debian's packages pocketsphinx-testdata and espeak-ng: install both")
    with tempfile.TemporaryDirectory() as folder, process.spawn() as ours, process.spawn() as theirs:
        voices = {
            "A reader": sorted(_RECORDINGS.glob("*.wav")),
            "espeak-ng": [_spoken(text, Path(folder, f"{at}.wav")) for at, text in enumerate(_TEXTS)],
        }
        ours.submit(whisper.start_torchweld, args.threads, folder).result()
        theirs.submit(whisper.start_ctranslate2, args.threads, folder).result()
        rows = [
            {"Voice": voice} | _race((ours, theirs), list(map(_features, paths)), args.rounds)
            for voice, paths in voices.items()
        ]
        if reasons := ours.submit(whisper.fallbacks).result():
            print("Steps fell back, so no figure is given:", *reasons, sep="\n", file=sys.stderr)
            return 1
    print(f"{host.cpu_name()}, {args.threads} threads", *rows, sep="\n")
    if args.json:
        output.write_json(args.json, {"benchmark": "whisper", "threads": args.threads, "results": rows})
    return 0


if __name__ == "__main__":
    sys.exit(main())
