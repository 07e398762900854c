import pytest
from hypothesis import HealthCheck, settings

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
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHWELD_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Inductor would reuse code that it wrote for another vector width, if the folder outlives the CPU.
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(scope="session", params=["avx512", "avx2"])
def isa(request):
    """Both vector widths on any host: a row that the host lacks is compiled from portable definitions."""
    return ISAS[request.param]
