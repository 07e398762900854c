"""Scripting and tracing through torchweld's own pipeline. Nothing here rests on TorchScript."""

from ._jit.scripted import script, trace

__all__ = ["script", "trace"]
