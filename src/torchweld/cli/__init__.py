"""The `torchweld` command."""

from torchweld.cli._main import main

__all__ = ["main"]
