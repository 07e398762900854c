"""`TORCHWELD_DEBUG` names the stages of compiling to print."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

STAGES = ("graph", "plan", "asm")


def show(stage: str, title: str, text: Callable[[], str]) -> None:
    wanted = {name.strip().lower() for name in os.environ.get("TORCHWELD_DEBUG", "").split(",")} - {""}
    if unknown := wanted.difference(STAGES):
        raise ValueError(f"TORCHWELD_DEBUG has no stage {min(unknown)!r}: choose from {', '.join(STAGES)}")
    if stage in wanted:
        print(f"== torchweld {stage}: {title}\n{text()}", file=sys.stderr)
