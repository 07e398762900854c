"""What could kill a process, or needs a fresh one. Run as a script, this prints the name of each case that passes."""

import copy
import importlib
import io
import multiprocessing
import pickle
import sys
import traceback
import warnings

import pytest
import torch
from torch.testing import assert_close

DEVICE = "dpcpp"
CASES = []


def case(function):
    CASES.append(function)
    return function


def _leaf():
    return torch.ones(3, device=DEVICE, requires_grad=True)


def _fail(*_):
    raise KeyError("mine")


@case
def backward():
    x = _leaf()
    (x * x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@case
def exceptions_in_hooks():
    for attach in (
        lambda x, y: x.register_hook(_fail),
        lambda x, y: y.register_hook(_fail),
        lambda x, y: x.register_post_accumulate_grad_hook(_fail),
        lambda x, y: y.grad_fn.register_hook(_fail),
        lambda x, y: y.grad_fn.register_prehook(_fail),
    ):
        x = _leaf()
        y = x * 2
        attach(x, y)
        with pytest.raises(KeyError, match="mine"):
            y.sum().backward()


@case
def exception_in_a_custom_backward():
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(_fail)

    with pytest.raises(KeyError, match="mine"):
        Failing.apply(_leaf()).sum().backward()


@case
def exception_in_an_unpack_hook():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, _fail):
        y = _leaf().sin()
    with pytest.raises(KeyError, match="mine"):
        y.sum().backward()


@case
def bad_data_for_a_factory():
    for data in ([1, "a"], [[1], [1, 2]], [2**80]):
        with pytest.raises((TypeError, ValueError, RuntimeError, OverflowError)):
            torch.tensor(data, device=DEVICE)
    with pytest.raises((TypeError, IndexError, ValueError, RuntimeError)):
        _leaf().detach()[[0, "a"]] = 1


@case
def storages():
    storage = torch.UntypedStorage(4, device=DEVICE).fill_(7)
    storage[1] = 3
    assert (storage.device.type, storage.tolist(), storage[1]) == (DEVICE, [7, 3, 7, 7], 3)
    assert torch.UntypedStorage([1, 2], device=DEVICE).cpu().tolist() == [1, 2]
    for other in (storage.clone(), copy.deepcopy(storage), storage.cpu().to(device=DEVICE)):
        assert (other.device.type, other.tolist()) == (DEVICE, [7, 3, 7, 7])
    assert storage.to(device="cpu").tolist() == [7, 3, 7, 7]
    assert storage.new().nbytes() == 0
    assert "dpcpp" in repr(storage)
    storage.byteswap(torch.int16)
    assert storage.resize_(4096).nbytes() == 4096
    assert storage[0] == 3
    with pytest.raises(RuntimeError, match="cannot be sliced"):
        storage[1:3]


@case
def typed_storages():
    x = torch.arange(3.0, device=DEVICE)
    x.storage()[1] = 5
    assert x.storage().tolist() == pickle.loads(pickle.dumps(x.storage())).tolist() == [0, 5, 2]
    assert torch.TypedStorage(2, dtype=torch.float32, device=DEVICE).fill_(1).tolist() == [1, 1]


@case
def set_grows_a_storage_and_leaves_aliases_alone():
    x = torch.arange(4.0, device=DEVICE)
    grown = torch.empty(0, device=DEVICE).set_(x.untyped_storage(), 0, (100, 100))
    grown[1:] = 0
    x[:].set_()
    assert x.tolist() == grown[0, :4].tolist() == [0, 1, 2, 3]


@case
def legacy_constructors():
    x = torch.ones(2, device=DEVICE)
    assert x.new(3).shape == (3,)
    assert x.new([1, 2]).tolist() == x.new_tensor([1, 2]).tolist() == [1, 2]
    assert x.new().numel() == 0
    assert torch._lazy_clone(x).tolist() == [1, 1]


@case
def sharing_memory():
    x = torch.ones(2, device=DEVICE).share_memory_()
    assert x.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="CPU"):
        x.untyped_storage()._share_fd_cpu_()


@case
def other_kinds_of_tensor():
    for sparse in (torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()):
        assert sparse.to(DEVICE).is_cpu
    assert torch.sparse_coo_tensor([[0]], [1.0], (2,), device=DEVICE).to_dense().tolist() == [1, 0]
    assert_close(torch.eye(2, device=DEVICE).to_sparse().to_dense().cpu(), torch.eye(2))
    assert torch.mm(torch.eye(2).to_sparse(), torch.ones(2, 1, device=DEVICE)).tolist() == [[1], [1]]


@case
def another_index():
    saved = io.BytesIO()
    torch.save(torch.ones(1), saved)
    for attempt in (
        lambda: torch.ones(1, device="dpcpp:1"),
        lambda: torch.tensor([1], device="dpcpp:1"),
        lambda: torch.ones(1).to("dpcpp:1"),
        lambda: _leaf().to("dpcpp:1"),
        lambda: torch.UntypedStorage(1, device="dpcpp:1"),
        lambda: torch.Generator("dpcpp:1"),
        lambda: torch.load(io.BytesIO(saved.getvalue()), map_location="dpcpp:1"),
    ):
        with pytest.raises(RuntimeError, match="no device dpcpp:1"):
            attempt()


@case
def generators():
    generator = torch.Generator(device=DEVICE).manual_seed(1)
    assert isinstance(generator, torch.Generator)
    expected = torch.randn(3, generator=torch.Generator().manual_seed(1))
    assert_close(torch.randn(3, device=DEVICE, generator=generator).cpu(), expected)


@case
def non_blocking():
    assert torch.ones(2).to(DEVICE, non_blocking=True).to("cpu", non_blocking=True).tolist() == [1, 1]


@case
def no_accelerator_appears():
    assert torch.accelerator.is_available() == torch.cuda.is_available()
    assert torch.get_device_module() is not torch.dpcpp
    state = torch.get_rng_state()
    with torch.random.fork_rng():
        torch.rand(1)
    assert torch.equal(state, torch.get_rng_state())


@case
def data_loader():
    loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, num_workers=1, pin_memory=True)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


@case
def backward_in_a_forked_child():
    child = multiprocessing.get_context("fork").Process(target=backward)
    child.start()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if "--backward-first" in sys.argv:
        torch.ones((), requires_grad=True).backward()
    importlib.import_module("torchweld.ipex")
    for each in CASES[:1] if "--backward-first" in sys.argv else CASES:
        try:
            each()
            print(each.__name__, flush=True)
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
