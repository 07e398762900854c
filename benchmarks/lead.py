"""torchweld's speed over the fastest peer's."""

import statistics
from dataclasses import dataclass

from benchmarks import metrics
from benchmarks.race import Result
from benchmarks.runners import PEERS


@dataclass(frozen=True)
class Lead:
    # Both are None if torchweld failed, or every peer did.
    speed: float | None
    peer: str | None
    failed_peers: list[str]


def leads(results: list[Result]) -> dict[str, Lead]:
    """For each model on which torchweld raced a peer."""
    found = {}
    for ours in (result for result in results if result.runner == "torchweld"):
        peers = [result for result in results if result.model == ours.model and result.runner in PEERS]
        ratios = [
            (metrics.speed_over(peer.round_seconds, ours.round_seconds), peer.runner)
            for peer in peers
            if not (peer.failure or ours.failure)
        ]
        if peers:
            found[ours.model] = Lead(
                *min(ratios, default=(None, None)), [peer.runner for peer in peers if peer.failure]
            )
    return found


def mean_lead(lead_by_model: dict[str, Lead]) -> float | None:
    """None if any model has no figure: a mean over the rest would flatter."""
    speeds = [lead.speed for lead in lead_by_model.values()]
    return statistics.geometric_mean(speeds) if speeds and None not in speeds else None
