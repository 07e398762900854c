"""torch's OpInfo database on the device against the CPU, forward and backward in fp32.

Workers append to a journal, so a crash costs one operator, and a run with the same journal resumes.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torchweld.ipex as ipex

SAMPLES = 4
AGREES, CRASHED, NOT_COMPARABLE = "agrees", "killed the process", "no fp32 sample runs on the CPU"
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if torch.float32 in info.supported_dtypes("cpu")}


def _copied(value, place):
    """With the whole storage, so that strides and offsets stay."""
    if isinstance(value, (str, torch.device)) and str(value) == "cpu":
        return place
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.detach().to(place).requires_grad_(value.requires_grad)
    storage = value.untyped_storage().clone().to(device=place)
    copy = torch.empty(0, dtype=value.dtype, device=place)
    return copy.set_(storage, value.storage_offset(), value.shape, value.stride()).requires_grad_(value.requires_grad)


def _run(info, sample, place):
    given = tree_map(
        lambda value: _copied(value, place),
        (sample.input, sample.args, sample.kwargs),
        is_leaf=lambda value: isinstance(value, torch.Size),
    )
    if info.name == "tensor_split":  # torch wants these indices on the CPU, for every device
        given = given[0], sample.args, sample.kwargs
    torch.manual_seed(0)
    results = tree_leaves(info(given[0], *given[1], **given[2]))
    if info.name in UNINITIALIZED:
        return [(result.shape, result.stride()) for result in results], []
    outputs, inputs = (
        [each for each in leaves if isinstance(each, torch.Tensor) and each.requires_grad]
        for leaves in (results, tree_leaves(given))
    )
    if not (outputs and inputs):
        return results, []
    outputs = [output.to_dense() for output in outputs]
    seeds = [torch.randn(output.shape, dtype=output.dtype).to(output.device) for output in outputs]
    return results, torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def verdict(info):
    torch.manual_seed(0)
    samples = list(itertools.islice(info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd), 60))
    compared = False
    for sample in samples[:: max(1, len(samples) // SAMPLES)][-SAMPLES:]:
        try:
            expected = _run(info, sample, "cpu")
        except Exception:
            continue
        compared = True
        tensors = [each for each in tree_leaves(expected) if isinstance(each, torch.Tensor) and each.numel()]
        finite = [each.detach().to_dense().nan_to_num(0, 0, 0) for each in tensors if each.is_floating_point()]
        scale = max([1.0, *(each.abs().max().item() for each in finite)])
        try:
            actual = _run(info, sample, ipex.DEVICE)
            actual = tree_map(lambda value: value.cpu() if isinstance(value, torch.Tensor) else value, actual)
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * scale, equal_nan=True)
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return AGREES if compared else NOT_COMPARABLE


def _read(journal):
    return dict(map(json.loads, journal.read_text().splitlines()))


def _work(journal, every):
    def note(name, text):
        with journal.open("a") as file:
            print(json.dumps([name, text]), file=file)

    warnings.simplefilter("ignore")
    done = _read(journal)
    for name, info in list(database().items())[::every]:
        if name not in done:
            note(name, CRASHED)  # stands unless the next line replaces it
            note(name, verdict(info))


def sweep(journal, every=1):
    """Each operator's verdict."""
    journal.touch()
    # An interrupted run looks like a crash, so those get another try.
    journal.write_text("".join(f"{json.dumps(line)}\n" for line in _read(journal).items() if line[1] != CRASHED))
    command = [sys.executable, "-m", "tests.device.opinfo", "--worker", f"--journal={journal}", f"--every={every}"]
    while True:
        before = len(_read(journal))
        if subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == 0:
            return {name: text for name, text in _read(journal).items() if text != NOT_COMPARABLE}
        if len(_read(journal)) == before:
            raise RuntimeError("a worker failed before its first operator")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.device.opinfo", description=__doc__)
    parser.add_argument("--journal", type=Path, help="a file to resume from")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th operator")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return _work(options.journal, options.every)
    with tempfile.TemporaryDirectory() as folder:
        verdicts = sweep((options.journal or Path(folder, "journal")).resolve(), options.every)
    others = {name: text for name, text in verdicts.items() if text != AGREES}
    for name, text in others.items():
        print(f"{name}: {text}")
    print(f"{len(verdicts) - len(others)} of {len(verdicts)} operators agree with the CPU")
    return len(others) > 0.01 * len(verdicts)


if __name__ == "__main__":
    sys.exit(main())
