"""Steady-state timing in alternating rounds."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

Call = Callable[[], Any]
Key = TypeVar("Key")

ROUNDS, TURN_SECONDS = 9, 0.08


def race(calls: Mapping[Key, Call], rounds: int = ROUNDS, seconds: float = TURN_SECONDS) -> dict[Key, float]:
    """Seconds per call: the median over rounds, in each of which every call has a turn. Calls must block."""
    turns: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            # Untimed: the caches fill again, and the previous runtime's threads stop spinning.
            if not turns[key] or turns[key][-1] < seconds:
                mean_time(call, seconds / 2)
            turns[key].append(mean_time(call, seconds))
    return {key: statistics.median(times) for key, times in turns.items()}


def rounds(quick: bool) -> int:
    return 1 if quick else ROUNDS


def mean_time(call: Call, seconds: float) -> float:
    """A mean, so that work which a runtime does only now and then is counted."""
    start, count = time.perf_counter(), 0
    while True:
        call()
        count += 1
        if (elapsed := time.perf_counter() - start) >= seconds:
            return elapsed / count


def timed(call: Call) -> tuple[Any, float]:
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def feeding(push: Callable[[Any], Any], pieces: Iterable[Any]) -> Call:
    """A call that pushes the next of `pieces`, round and round."""
    supply = itertools.cycle(pieces)
    return lambda: push(next(supply))
