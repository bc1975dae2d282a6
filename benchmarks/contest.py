"""Measure one row: check every contender against the offline function, then race them."""

import dataclasses

import numpy as np

from benchmarks import floor, timing
from benchmarks.report import micros, progress
from benchmarks.rows import Peer, Row
from benchmarks.workloads import Workload, agrees

OURS = "pulsejax"


@dataclasses.dataclass
class Result:
    row: Row
    seconds: dict[str, float]  # per push, by contender
    absent: dict[str, str]  # "missing" or "failed", by peer
    notes: list[str]
    floor: float
    share_of_peak: float

    def speed_up(self, sets_target: bool) -> float | None:
        """Over the fastest of the peers that set the target, or of the others."""
        names = [peer.name for peer in self.row.peers if peer.sets_target == sets_target and peer.name in self.seconds]
        return min(self.seconds[name] for name in names) / self.seconds[OURS] if names else None


def measure(row: Row, quick: bool) -> Result:
    workload = row.load(quick)
    expected, push = workload.expected(), workload.live()
    if not agrees(workload.joined(push), expected):
        raise SystemExit(f"{row.title}: pulsejax differs from the offline function.")
    calls, absent, notes = {OURS: timing.feeding(push, workload.pieces)}, {}, []
    for peer in row.peers:
        try:
            configuration, calls[peer.name] = fastest(peer, workload, expected, quick)
            notes.append(
                f"{peer.name}: {configuration}" + (f" (not checked: {peer.unchecked})" if peer.unchecked else "")
            )
        except Exception as error:  # one broken runtime should not cost the whole table
            absent[peer.name] = "missing" if isinstance(error, ModuleNotFoundError) else "failed"
            progress(f"  {peer.name} {absent[peer.name]}: {error!r}")
    seconds = timing.race(calls, timing.rounds(quick))
    flops = workload.flops * (workload.batch or 1)
    least = floor.floor(workload.weight_bytes, flops)
    return Result(row, seconds, absent, notes, least, flops / floor.peak() / seconds[OURS])


def fastest(peer: Peer, workload: Workload, expected: np.ndarray, quick: bool) -> tuple[str, timing.Call]:
    """The peer's best configuration, with its caches full."""
    calls = {}
    for name, push in peer.configurations(workload).items():
        if not agrees(workload.joined(push), expected) and not peer.unchecked:
            raise ValueError(f"its output differs from the offline function's ({name})")
        calls[name] = timing.feeding(push, workload.pieces)
    trial = timing.race(calls, rounds=1 if quick else 3, seconds=0.04)
    progress(f"  {peer.name}: " + "; ".join(f"{name} {micros(seconds)} us" for name, seconds in trial.items()))
    best = min(trial, key=trial.__getitem__)
    return best, calls[best]
