"""Facts about the machine and the process."""

import os
import platform
import resource
import sys
from importlib import metadata
from pathlib import Path

_PACKAGES = (
    "torchweld",
    "torch",
    "llvmlite",
    "transformers",
    "openvino",
    "nncf",
    "onnxruntime",
    "onnxscript",
    "zentorch",
)
_FEATURES = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile", "asimd", "asimddp", "bf16")


def cpu_name() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def cpu_features() -> list[str]:
    flags = (_field("/proc/cpuinfo", "flags") or _field("/proc/cpuinfo", "Features")).split()
    return [feature for feature in _FEATURES if feature in flags]


def has_bf16() -> bool:
    return any("bf16" in feature for feature in cpu_features())


def int8_saturates() -> bool:
    """Without VNNI, x86 saturates on full-range products, so a peer's quantizer must give up a bit."""
    features = cpu_features()
    return "avx2" in features and not any("vnni" in feature for feature in features)


def physical_cores() -> int:
    """The cores that this process may use, with hyper-threads counted once."""
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(topology.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    except (AttributeError, OSError):
        return os.cpu_count() or 1


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def describe() -> dict:
    # Imported here, since a peer's process imports this module and its memory is measured.
    from llvmlite import binding

    # A virtual machine often hides the CPU's model, and LLVM's name for its core tells the generations apart.
    return {"cpu": cpu_name(), "core": binding.get_host_cpu_name(), "features": cpu_features(), "versions": versions()}


def resident_bytes() -> int:
    return int(_field("/proc/self/status", "VmRSS").split()[0]) * 1024


def peak_memory_bytes() -> int:
    # On Linux `ru_maxrss` starts from the parent's peak, while VmHWM is this program's alone.
    if peak := _field("/proc/self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _field(path: str, name: str) -> str:
    lines = Path(path).read_text().splitlines() if os.path.exists(path) else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
