"""Writes that torch's version counters miss. Each way of watching a weight must see them all."""

import copy
import ctypes
import multiprocessing

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_same, assert_same_call, both_entry_points, net, reasons
from torchweld._frontend.guards import storages
from torchweld._frontend.guards.storages import Method
from torchweld._runtime import pages

IDS = torch.arange(10).view(2, 5)


def mlp():
    """The first weight spans many pages."""
    return nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 4)).eval()


def rows():
    return torch.randn(3, 128)


def method_of(tensor):
    return storages._known[tensor.untyped_storage()].method


@pytest.fixture(params=["protected", "unprotected", "no pagemap"])
def kernel(request, monkeypatch):
    """What Linux lets the process know of its pages."""
    if request.param != "protected":
        monkeypatch.setattr(pages, "protect", lambda _: False)
    if request.param == "no pagemap":
        monkeypatch.setattr(pages, "shows_writes", lambda: False)


def set_element(index):
    return lambda weight: weight.data.view(-1).__setitem__(index, weight.data.view(-1)[index] + 5)


WRITES = {
    "average": lambda weight: weight.data.mul_(0.5).add_(0.01),
    "first element": set_element(0),
    "middle element": set_element(16001),
    "last element": set_element(-1),
    "numpy": lambda weight: weight.detach().numpy().__imul__(-2),
    "storage": lambda weight: weight.untyped_storage().copy_((torch.randn_like(weight) / 9).untyped_storage()),
}


@pytest.mark.parametrize("mapped", [False, True], ids=["allocated", "mapped"])
@torch.no_grad()
def test_every_write_shows(kernel, mapped, tmp_path):
    model = mlp()
    if mapped:
        torch.save(model.state_dict(), tmp_path / "weights")
        model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, rows())
    for write in [*WRITES.values()] * 2:
        write(model[0].weight)
        for _ in range(2):
            assert_same_call(fast, model, rows())
            assert_kernels_ran(fast)
    assert torchweld.explain(fast).captures == 1


@both_entry_points
@torch.no_grad()
def test_an_array_that_was_taken_before_the_first_call(kernel, entry):
    model = mlp()
    array, fast = model[0].weight.detach().numpy(), entry(model)
    for _ in range(3):
        assert_same_call(fast, model, rows())
        array[100, 50] += 4
    assert_kernels_ran(fast)


@torch.no_grad()
def test_weights_that_are_only_read_are_not_packed_again(kernel):
    model = mlp()
    fast = torchweld.optimize(model)
    fast(rows())
    weights = fast.forward.compiled()[0].latest.weights
    model(rows()), model.state_dict(), model[0].weight.detach().numpy().sum()
    fast(rows())
    assert fast.forward.compiled()[0].latest.weights is weights


@torch.no_grad()
def test_a_large_weight_is_not_checksummed_at_each_call(kernel):
    model = mlp()
    torchweld.optimize(model)(rows())
    assert method_of(model[0].weight) in (Method.PAGES, Method.MARK)


@torch.no_grad()
def test_a_second_optimize_sees_a_write_too(kernel):
    model = mlp()
    first = torchweld.optimize(model)
    first(rows())
    model[0].weight.data.mul_(3)
    for fast in (torchweld.optimize(model), first):
        assert_same_call(fast, model, rows())
        assert_kernels_ran(fast)


@torch.no_grad()
def test_a_write_by_another_process():
    model = mlp().share_memory()
    fast = torchweld.optimize(model)
    fast(rows())
    array = model[0].weight.detach().numpy()
    child = multiprocessing.get_context("fork").Process(target=array.__imul__, args=(2,))
    child.start()
    child.join()
    for _ in range(2):
        assert_same_call(fast, model, rows())
    assert_kernels_ran(fast)
    assert any(step.operators == ("checksum",) for step in torchweld.explain(fast).steps)


@torch.no_grad()
def test_a_write_by_a_collective(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = mlp()
    fast = torchweld.optimize(model)
    fast(rows())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.scatter(model[0].weight.data, [torch.randn(256, 128) / 9])
    finally:
        dist.destroy_process_group()
    assert_same_call(fast, model, rows())
    assert_kernels_ran(fast)


@both_entry_points
@torch.no_grad()
def test_refresh_shows_a_write_through_a_raw_pointer(kernel, entry):
    model = mlp()
    address, fast = model[0].weight.data_ptr(), entry(model)
    fast(rows())
    ctypes.memset(address + 20000, 0, 40000)
    torchweld.refresh(fast)
    assert_same_call(fast, model, rows())
    assert_kernels_ran(fast)


@torch.no_grad()
def test_under_dynamo_in_train_mode():
    model = net(lambda m, x: m.mlp(x) if x.sum() > -1e9 else x, mlp=mlp()).train()
    fast = torchweld.optimize(model)
    for _ in range(3):
        assert_same_call(fast, model, rows())
        model.mlp[0].weight.data.clamp_(-0.05, 0.05).neg_()
    assert_kernels_ran(fast)


@torch.no_grad()
def test_a_table_that_kernels_read_in_place():
    model = nn.Sequential(nn.Embedding(500, 64), nn.Tanh()).eval()
    fast = torchweld.optimize(model)
    for row in range(3):
        assert_same_call(fast, model, IDS)
        model[0].weight.data[row] += 1
    assert_kernels_ran(fast)


def llama():
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes)).eval()


@torch.no_grad()
def test_lora_adapters_on_a_checkpoint(tmp_path):
    import peft
    from peft.utils.hotswap import hotswap_adapter

    llama().save_pretrained(tmp_path / "base")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False)).eval()
    eager = copy.deepcopy(model)
    model.save_pretrained(tmp_path / "other")
    file = tmp_path / "other" / "adapter_model.safetensors"
    safetensors.torch.save_file({name: -3 * each for name, each in safetensors.torch.load_file(file).items()}, file)
    fast = torchweld.optimize(model)
    for change in (
        lambda model: None,
        lambda model: hotswap_adapter(model, str(tmp_path / "other"), "default", torch_device="cpu"),
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
    ):
        change(fast), change(eager)
        assert_same(fast(input_ids=IDS).logits, eager(input_ids=IDS).logits)
        assert_kernels_ran(fast)
    assert reasons(fast) == []
    merged = fast.merge_and_unload()
    assert_same(merged(input_ids=IDS).logits, eager(input_ids=IDS).logits)
    assert_kernels_ran(merged)


@torch.no_grad()
def test_small_weights_that_share_a_page_of_a_checkpoint(kernel, tmp_path):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).eval()
    torch.save(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    fast, x = torchweld.optimize(model), torch.randn(2, 8)
    for layer in (0, 1, 1, 2, 0):
        for _ in range(2):
            assert_same_call(fast, model, x)
        model[layer].weight.data.numpy()[0] += 1
    assert_same_call(fast, model, x)
    assert_kernels_ran(fast)


@pytest.mark.parametrize(
    "resize",
    [
        lambda weight: weight.resize_(512, 128),
        lambda weight: weight.data.resize_as_(torch.empty(512, 128)),
        lambda weight: weight.untyped_storage().resize_(0).resize_(4 * weight.numel()),
    ],
    ids=["parameter", "data", "storage"],
)
@torch.no_grad()
def test_a_watched_weight_can_be_resized(kernel, resize):
    model = mlp().requires_grad_(False)
    fast = torchweld.optimize(model)
    fast(rows())
    resize(model[0].weight)
    model[0].weight.resize_(256, 128).normal_(std=0.1)
    assert_same_call(fast, model, rows())
    assert_kernels_ran(fast)
