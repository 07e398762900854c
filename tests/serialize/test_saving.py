"""What cannot be saved says what to do instead, and a save that fails loses nothing."""

import errno
import os
import resource
import signal

import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import net
from tests.serialize.models import mlp, saved
from torchweld._serialize.format import checksums


def assert_refused(fast, path, advice):
    with pytest.raises(torchweld.ModelFileError, match=advice):
        torchweld.save(fast, path)
    assert os.listdir(path.parent) == []


def test_a_model_that_was_never_called(path):
    fast = torchweld.optimize(mlp())
    assert_refused(fast, path, "cannot save Sequential: it has not been called.*warmup")
    fast[0](torch.randn(2, 16))
    assert_refused(fast, path, "such as '0', which can be saved by itself")
    torchweld.save(fast[0], path)
    assert torchweld.load(path)(torch.randn(3, 16)).shape == (3, 32)


def test_a_model_that_changed_since_its_call(path):
    fast = torchweld.optimize(net(lambda self, x: x * self.factor, factor=2))
    fast(torch.ones(2))
    fast.factor = 3
    assert_refused(fast, path, "since it was optimized or changed")


def test_train_mode_and_hooks(path):
    fast = torchweld.optimize(mlp())
    fast(torch.randn(2, 16))
    assert_refused(fast.train(), path, r"call \.eval\(\)")
    for module, advice in ((fast.eval(), "add them again after load"), (fast[0], "a submodule has hooks")):
        with module.register_forward_hook(lambda *call: call[2] * 2):
            assert_refused(fast, path, advice)


def test_a_model_that_only_dynamo_captures(path):
    fast = torchweld.optimize(net(lambda self, x, plain=False: x + 1 if plain or x.sum() > 0 else -x))
    fast(torch.ones(3))
    assert_refused(fast, path, "depend on its tensors' values.*torchweld.optimize")
    fast(torch.ones(3), plain=True)
    with pytest.warns(UserWarning, match="left out of the file"):
        torchweld.save(fast, path)


def test_other_objects(path):
    assert_refused(torch.compile(mlp(), backend="torchweld"), path, r"save torchweld\.optimize\(model\) instead")
    with pytest.raises(TypeError, match="not this Sequential"):
        torchweld.save(mlp(), path)


def test_a_custom_operator(path):
    @torch.library.custom_op("saving_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    fast = torchweld.optimize(net(lambda self, x: torch.ops.saving_test.twice(x)))
    fast(torch.ones(2))
    assert_refused(fast, path, "'saving_test.twice.default' is not on the list")


@pytest.fixture
def old_file_and_new_model(path):
    saved(nn.ReLU().eval(), path, torch.ones(2))
    before, fast = path.read_bytes(), torchweld.optimize(mlp(128))
    fast(torch.randn(2, 128))
    yield fast
    assert path.read_bytes() == before


def test_a_full_disk_leaves_the_old_file(path, old_file_and_new_model):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))  # to the writer, this is a disk that fills up
    try:
        with pytest.raises(OSError) as raised:
            torchweld.save(old_file_and_new_model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert os.listdir(path.parent) == [path.name]


def test_a_killed_save_leaves_the_old_file(path, old_file_and_new_model):
    if (child := os.fork()) == 0:
        try:
            checksums.write_checksum = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # with the weights written
            torchweld.save(old_file_and_new_model, path)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def test_the_path_keeps_its_link_and_its_mode(path, tmp_path):
    fast, _ = saved(nn.ReLU().eval(), path, torch.ones(2))
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    (tmp_path / "link").symlink_to(path)
    torchweld.save(fast, tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        torchweld.save(fast, tmp_path / "absent" / "model.weld")
    with pytest.raises(IsADirectoryError):
        torchweld.save(fast, tmp_path)
