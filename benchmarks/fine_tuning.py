"""Fine-tunes MiniLM through transformers' `Trainer`, on texts of mixed length, with an evaluation after each epoch."""

import argparse
import os
import random
import sys
import tempfile
import time
from typing import NamedTuple

import torch
import transformers

import torchweld
from benchmarks import data, host, options, output
from benchmarks.process import spawn

_NAME = "sentence-transformers/all-MiniLM-L6-v2"
_EPOCHS, _BATCH, _LONGEST, _HELD_OUT = 3, 16, 128, 96
_MOST_GAP = 0.01  # between the two runs' losses, at any step


class Run(NamedTuple):
    seconds: float  # from the loaded model on, so with all compiling
    losses: list[float]  # of each step and each evaluation
    captures: int


def fine_tune(is_optimized: bool, samples: int, threads: int) -> Run:
    """The task is to tell whether a paragraph quotes code."""
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_NAME)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(_NAME)
    texts = random.Random(0).sample(data.paragraphs(), samples + _HELD_OUT)
    rows = [{**tokenizer(text, truncation=True, max_length=_LONGEST), "label": int('"' in text)} for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHWELD_CACHE"] = folder
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=_EPOCHS,
            per_device_train_batch_size=_BATCH,
            per_device_eval_batch_size=_BATCH,
            eval_strategy="epoch",
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            use_cpu=True,
        )
        began = time.perf_counter()
        model = torchweld.optimize(model) if is_optimized else model
        parts = {"train_dataset": rows[:samples], "eval_dataset": rows[samples:], "processing_class": tokenizer}
        trainer = transformers.Trainer(model, settings, **parts)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        seconds = time.perf_counter() - began
        losses = [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
        return Run(seconds, losses, torchweld.explain(model).captures if is_optimized else 0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--samples", type=options.positive, default=640, help="texts in an epoch (640)")
    options.add_threads_and_json(parser)
    args = parser.parse_args()
    runs = []
    for is_optimized in (False, True):
        with spawn() as process:
            runs.append(process.submit(fine_tune, is_optimized, args.samples, args.threads).result())
    eager, ours = runs
    gap = torch.tensor(eager.losses).sub(torch.tensor(ours.losses)).abs().max().item()
    result = {
        "Steps": str(len(eager.losses) - _EPOCHS),
        "eager, s": f"{eager.seconds:.0f}",
        "torchweld, s": f"{ours.seconds:.0f}",
        "Speed": f"{eager.seconds / ours.seconds:.2f}" if gap <= _MOST_GAP else "failed",
        "Captures": str(ours.captures),
        "Last loss": f"{eager.losses[-1]:.3f}",
        "Largest gap in a loss": f"{gap:.0e}",
    }
    print(f"{host.cpu_name()}, {args.threads} threads\n{result}")
    if args.json:
        output.write_json(args.json, {"benchmark": "fine-tuning", "result": result})
    return int(result["Speed"] == "failed")


if __name__ == "__main__":
    sys.exit(main())
