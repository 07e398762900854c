import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.platforms.emulator import ARM_ROWS, emulating
from tests.platforms.toolchain import Toolchain
from tests.support import last_call
from torchweld._codegen.isa import ISAS

# No deadline, since an example may compile a kernel.
settings.register_profile(
    "torchweld",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("torchweld"), derandomize=False, max_examples=500)
settings.load_profile("torchweld")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own  # so that workers compile a kernel once
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHWELD_CACHE", str(shared / "cache"))
        # Inductor would reuse code that it wrote for another vector width, if the folder outlives the CPU.
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Or each full collection would go through all that earlier files have imported and kept."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def record_last_calls():
    with last_call.recording():
        yield


@pytest.fixture(scope="session", autouse=True)
def any_number_of_threads():
    """Tests cut work for more threads than the machine has cores."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchweld._system.usable_cores", lambda: 1024)
        yield


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=ARM_ROWS, help="run the tests that take `isa` on this row, under qemu")


def pytest_generate_tests(metafunc):
    if "isa_name" in metafunc.fixturenames:
        row = metafunc.config.getoption("emulate")
        metafunc.parametrize("isa_name", [row] if row else ["avx512", "avx2"], scope="session")


def pytest_collection_modifyitems(config, items):
    if config.getoption("emulate"):
        items[:] = [item for item in items if "isa_name" in item.fixturenames]


@pytest.fixture(scope="session")
def isa(request, isa_name):
    """Both of x86's vector widths on any host: a row that the host lacks is compiled from portable definitions."""
    return request.getfixturevalue("emulated")(isa_name) if isa_name in ARM_ROWS else ISAS[isa_name]


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory):
    if missing := Toolchain.missing():
        # In CI a skip would hide a broken install step.
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    return Toolchain(tmp_path_factory.mktemp("aarch64"))


@pytest.fixture(scope="session")
def emulated(toolchain):
    """Gives the Arm row of this name. Programs planned for it run its real instructions under qemu."""
    with emulating(toolchain) as row:
        yield row
