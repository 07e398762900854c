"""Links and runs AArch64 code, with Debian's cross compiler and qemu-user."""

import re
import shutil
import subprocess
from pathlib import Path

_PACKAGES = "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
_QEMU = "qemu-aarch64"
_GCC, _LD, _NM, _OBJCOPY = (f"aarch64-linux-gnu-{tool}" for tool in ("gcc", "ld", "nm", "objcopy"))
_LINKER_SCRIPT = "SECTIONS {{ . = {}; .all : {{ *(.text*) *(.rodata*) }} }}"


def _run(*command, data=None):
    done = subprocess.run(list(map(str, command)), input=data, capture_output=True, timeout=300)
    assert done.returncode == 0, f"{command[0]} ended with {done.returncode}: {done.stderr.decode(errors='replace')}"
    return done.stdout


class Toolchain:
    @staticmethod
    def missing():
        absent = [name for name in (_QEMU, _GCC, _LD) if not shutil.which(name)]
        return absent and f"{', '.join(absent)} not found: `apt-get install {_PACKAGES}`"

    def __init__(self, folder):
        self._folder, self._guest = folder, folder / "guest"
        # All of libm and libgomp, since routines are linked later and may call anything in them.
        whole = ["-Wl,--whole-archive", "-lm", "-lgomp", "-Wl,--no-whole-archive", "-Wl,--allow-multiple-definition"]
        _run(_GCC, "-static", "-O1", Path(__file__).with_name("guest.c"), *whole, "-o", self._guest)
        symbols = _run(_NM, self._guest).decode()
        found = re.findall(r"^(\w+) [TW] (\w+)$", symbols, re.MULTILINE)
        found += re.findall(r"^(\w+) [Tt] __(mem\w+)_generic$", symbols, re.MULTILINE)  # memset itself only picks one
        self._symbols = "".join(f'PROVIDE("{name}" = 0x{address});\n' for address, name in found)

    def link(self, object_code, address):
        """The code of an object file's one function and its constants, as they must lie at `address`."""
        source, script, flat = (self._folder / name for name in ("routine.o", "routine.ld", "routine.bin"))
        source.write_bytes(object_code)
        script.write_text(self._symbols + _LINKER_SCRIPT.format(address))
        _run(_LD, "-T", script, source, "-o", self._folder / "routine")
        _run(_OBJCOPY, "-O", "binary", "-j", ".all", self._folder / "routine", flat)
        return flat.read_bytes()

    def call(self, cpu, image, base):
        """The image of memory after the call that its first words describe."""
        return _run(_QEMU, "-cpu", cpu, self._guest, base, len(image), data=image)

    def auxiliary_vector(self, cpu):
        return [int(line) for line in _run(_QEMU, "-cpu", cpu, self._guest).split()]
