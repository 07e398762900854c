"""Races torchweld against its peers. Run `python -m benchmarks --help` or `python -m benchmarks.accuracy --help`."""

import os

# The peers report usage over the network by default, and a benchmark has no business doing so.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("NNCF_CI", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
