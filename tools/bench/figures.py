"""The ratios that the report and the plots show."""

import statistics
from dataclasses import dataclass
from typing import Any

from . import baseline
from .cases import GRID
from .peers import OURS

LARGEST = str(GRID[-1])


@dataclass(frozen=True)
class Figures:
    name: str
    ours: dict[str, float]  # microseconds by token count
    peers: dict[str, dict[str, float]]
    limit_share: float | None  # of the run's best copy rate, at the largest token count

    @property
    def speedups(self) -> dict[str, float]:
        """Over whichever peer is fastest at each point."""
        best = {tokens: [times[tokens] for times in self.peers.values() if tokens in times] for tokens in self.ours}
        return {tokens: min(times) / self.ours[tokens] for tokens, times in best.items() if times}

    def mean_speedup(self, peer: str | None = None) -> float:
        if peer is None:
            return statistics.geometric_mean(self.speedups.values())
        return statistics.geometric_mean(time / self.ours[tokens] for tokens, time in self.peers[peer].items())


def bytes_per_second(record: dict[str, Any], implementation: str) -> float | None:
    time = record["gpu_us"].get(implementation, {}).get(LARGEST)
    return time and record["bytes_per_token"] * int(LARGEST) / time * 1e6


def copy_limit(speed: dict[str, Any]) -> float:
    return max(bytes_per_second(record, "copy") or 0 for record in speed.values())


def is_steady(speed: dict[str, Any]) -> bool:
    """Whether most copies ran near the best rate, which they do not on a card that is throttled or shared."""
    rates = [rate for record in speed.values() if (rate := bytes_per_second(record, "copy"))]
    return not rates or statistics.median(rates) >= 0.9 * max(rates)


def figures(speed: dict[str, Any]) -> list[Figures]:
    found = []
    for name, record in speed.items():
        peers = {peer: times for peer, times in record["gpu_us"].items() if peer not in (OURS, baseline.NAME, "copy")}
        rate = bytes_per_second(record, OURS)
        found.append(Figures(name, record["gpu_us"].get(OURS, {}), peers, rate and rate / copy_limit(speed)))
    return found
