"""Embeds a folder of Parquet files on Ray Data. See docs/ray.md.

python examples/embed_parquet.py texts/ embedded/ --workers 2
"""

import argparse
import os
from pathlib import Path

import pyarrow as pa
import ray
import torch

import torchweld


def save_model(name: str, path: Path) -> None:
    """Only the driver needs sentence-transformers. Workers need the file alone."""
    from sentence_transformers import SentenceTransformer

    fast = torchweld.optimize(SentenceTransformer(name, device="cpu").eval())
    torchweld.warmup(fast, ["A short text.", "And another one, which is somewhat longer."])
    torchweld.save(fast, path)


class Embedder:
    """Ray makes one for each worker, and makes it again if the worker dies."""

    def __init__(self, path: str, column: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.model, self.column = torchweld.load(path), column
        self.model.encode("The first call maps the packed weights.")

    def __call__(self, batch: pa.Table) -> pa.Table:
        """A row with no text gets no embedding."""
        texts = batch[self.column].to_pylist()
        present = [text for text in texts if text is not None]
        vectors = iter(self.model.encode(present) if present else ())
        embeddings = [None if text is None else next(vectors) for text in texts]
        return batch.append_column("embedding", pa.array(embeddings, pa.list_(pa.float32())))


def embed(source: Path, target: Path, model: Path, column: str, workers: int, worker: type = Embedder) -> None:
    """The paths must be the same on every host."""
    cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    # A worker cannot span hosts, so its share is the largest with which all of them fit.
    threads = max((size for size in range(1, max(cores) + 1) if sum(n // size for n in cores) >= workers), default=0)
    if not threads:
        raise SystemExit(f"{workers} workers do not fit on {sum(cores)} cores")
    rows = ray.data.read_parquet(str(source.resolve()))
    if column not in rows.schema().names:
        raise SystemExit(f"{source} has no column {column!r}, only {', '.join(rows.schema().names)}")
    embedded = rows.map_batches(
        worker,
        fn_constructor_args=(str(model.resolve()), column, threads),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads - 1,  # if the workers reserved every core, no file would ever be read
        scheduling_strategy="SPREAD",
        batch_size=256,
        batch_format="pyarrow",
    )
    embedded.write_parquet(str(target.resolve()))


def main() -> None:
    parser = argparse.ArgumentParser(description="Adds an embedding to each row of some Parquet files.")
    parser.add_argument("source", type=Path, help="a folder of Parquet files")
    parser.add_argument("target", type=Path, help="a new folder")
    parser.add_argument("--column", default="text")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--file", type=Path, default=Path("embedder.weld"), help="the saved model")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="if there is no such file yet"
    )
    options = parser.parse_args()
    if not options.source.exists():
        parser.error(f"there is no {options.source}")
    if options.target.exists() and any(options.target.iterdir()):
        parser.error(f"{options.target} is not empty, and its rows would mix with the new ones")
    if not options.file.exists():
        save_model(options.model, options.file)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(include_dashboard=None if "RAY_ADDRESS" in os.environ else False)
    embed(options.source, options.target, options.file, options.column, options.workers)


if __name__ == "__main__":
    main()
