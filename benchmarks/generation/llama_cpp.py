"""llama.cpp as a peer: built for this CPU from the source in llama-cpp-python's sdist, and timed by its own tool."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}


def _run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path  # as `make generation` fills it

    def file_of(self, name: str, dtype: str) -> Path:
        """The model's GGUF file, which is made once."""
        stem = self.folder / name.replace("/", "--")
        whole, rounded, draft = (Path(f"{stem}-{kind}.gguf") for kind in ("bf16", FORMATS[dtype], "draft"))
        if not whole.exists():
            (converter,) = self.folder.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")
            checkpoint = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
            _run(sys.executable, converter, checkpoint, "--outtype", "bf16", "--outfile", draft)
            draft.rename(whole)
        if not rounded.exists():
            _run(self.folder / "build/bin/llama-quantize", whole, draft, FORMATS[dtype])
            draft.rename(rounded)
        return rounded

    def speed(self, file: Path, threads: int, prompt: int = 0, reply: int = 0, depth: int = 0) -> float:
        """Tokens a second, with flash attention or without, whichever is faster. No token is sampled."""
        sizes = "-p", prompt, "-n", reply, "-d", depth
        options = "-m", file, "-t", threads, "-fa", "0,1", "-r", 1, "-o", "json"
        return max(run["avg_ts"] for run in json.loads(_run(self.folder / "build/bin/llama-bench", *sizes, *options)))
