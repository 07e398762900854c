#!/usr/bin/env bash
# Runs pytest with these arguments in a Windows Python under Wine: wine.sh FOLDER TORCH ARGUMENTS...
# FOLDER is filled at the first run. That needs wine, micromamba, pip and GNU ld.
set -euo pipefail
mkdir -p "$1"
folder=$(realpath "$1") torch=$2
shift 2

# Wine's own C runtime lacks functions that NumPy calls, and Intel's OpenMP asks for a NUMA call that it lacks too.
export WINEPREFIX=$folder/prefix WINEDEBUG=-all KMP_AFFINITY=disabled
export WINEDLLOVERRIDES='ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d'

if [ ! -e "$folder/ready" ]; then
    rm -rf "$folder/python" "$folder/packages"
    micromamba create -q -y -p "$folder/python" --platform win-64 -c conda-forge python=3.11
    install=(python3 -m pip install -q --no-compile --target "$folder/packages" --platform win_amd64)
    install+=(--python-version 3.11 --only-binary=:all:)
    # pip reads the conditions of torch's requirements for this system, so they are named here.
    "${install[@]}" --no-deps "$torch"
    "${install[@]}" filelock fsspec jinja2 networkx setuptools typing-extensions \
        llvmlite numpy platformdirs rich safetensors sympy xxhash colorama hypothesis pytest
    # safetensors needs a random number from a library that older Wines lack. This one passes the call on.
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/random.def"
    ld -m i386pep --shared -e 0 "$folder/random.def" -o "$folder/python/bcryptprimitives.dll"
    winecfg -v win10
    touch "$folder/ready"
fi

export PYTHONPATH="Z:$PWD/src;Z:$folder/packages" PYTHONPYCACHEPREFIX="Z:$folder/bytecode"
wine "$folder/python/python.exe" -u -m pytest -q -p no:cacheprovider "$@" </dev/null 2>&1 | cat
