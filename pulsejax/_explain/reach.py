"""How far back and ahead frames depend on the input, far from both ends of a long stream."""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from pulsejax._explain.links import NOW, Link, Links, rate_of
from pulsejax._index.coords import T
from pulsejax._index.expr import INF, Size, leaves, of_atom, period, substitute
from pulsejax._index.solve import greatest, least
from pulsejax._ir.ops import Recurrence
from pulsejax._ir.steps import UNBOUNDED
from pulsejax._ir.values import Value
from pulsejax._plan.plan import Plan

_FAR, _LENGTH = 2**32, 2**48


class Reach(NamedTuple):
    """For each frame of one cycle, the interval from `start` to `stop` that it needs. An empty one is inf to -inf."""

    start: np.ndarray
    stop: np.ndarray
    shift: float  # how far both move in a cycle

    def at(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cycles, phases = np.divmod(frames, len(self.start))
        return self.start[phases] + cycles * self.shift, self.stop[phases] + cycles * self.shift


def link_reach(plan: Plan, reader: Value, link: Link) -> Reach:
    """The frames of its source that a link between two streams reads."""
    return _solve(link.where, link.when, rate_of(link.source) / rate_of(reader), plan.domain.nearest(_LENGTH, 1))


@functools.lru_cache(maxsize=1024)
def _solve(where: Size, when: Size, ratio: Fraction, length: int) -> Reach:
    where, when = (substitute(e, {T: length}) for e in (where, when))
    cycle = ratio.denominator
    for e in (where, when):
        for variable in (of_atom(atom) for atom in leaves(e) if atom.kind == "var" and atom.hi == INF):
            cycle = math.lcm(cycle, (period(e, variable) / (Fraction(1) if variable is NOW else ratio)).numerator)
    origin = _FAR // cycle * cycle
    bounds = []
    for phase in range(cycle):
        frame, given = (substitute(e, {NOW: origin + phase}) for e in (where - int(origin * ratio), when))
        bounds.append((least(frame, given), greatest(frame, given) + 1))
    table = np.array(bounds, float)
    start, stop = np.where(abs(table) < UNBOUNDED, table, np.copysign(INF, table)).T
    return Reach(start, stop, float(cycle * ratio))


def input_reach(plan: Plan, links: Links, unit: int) -> dict[Value, Reach]:
    """For each stream, the time that it needs of any input, in frames of an input with `unit` of them per unit of T."""
    streams = [value for value in links if rate_of(value) > 0]
    reads = {x: [(k.source, link_reach(plan, x, k)) for k in links[x] if k.source.axes] for x in streams}
    cycle = math.lcm(
        plan.pulse_multiple, *((len(r.start) / rate_of(x)).numerator for x in streams for _, r in reads[x])
    )
    found: dict[Value, Reach] = {}
    for value in streams:
        frames = np.arange(int(cycle * rate_of(value)))
        start, stop = np.full(len(frames), INF), np.full(len(frames), -INF)
        if value in plan.inputs:
            start, stop = frames * unit / int(rate_of(value)), (frames + 1) * unit / int(rate_of(value))
        for source, read in reads[value]:
            first, last = _through(found[source], *read.at(frames))
            start, stop = np.minimum(start, first), np.maximum(stop, last)
        if any(not link.source.axes and _is_read_far_in(plan, link) for link in links[value]):
            start[:] = -INF
        if isinstance(value.op, Recurrence) and (start < INF).any():
            start[:], stop = -INF, np.maximum(np.maximum.accumulate(stop), stop.max() - cycle * unit)
        found[value] = Reach(start, stop, cycle * unit)
    return found


def _is_read_far_in(plan: Plan, link: Link) -> bool:
    return least(0, substitute(link.when, {T: plan.domain.nearest(_LENGTH, 1), NOW: _FAR})) < INF


def _through(source: Reach, lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What the source's frames from `lo` up to `hi` need, taken together."""
    if not (source.start < INF).any():
        return np.full(len(lo), INF), np.full(len(lo), -INF)
    cycle = len(source.start)
    count = np.clip(np.maximum(hi, -UNBOUNDED) - np.minimum(lo, UNBOUNDED), 1, cycle)
    # Each cycle needs later input than the one before, so only the first and last cycle of an interval matter.
    starts, stops = source.at(np.arange(2 * cycle + 1))
    ends = []
    for begin, values, extreme in ((lo, starts, np.minimum), (hi - count, stops, np.maximum)):
        finite = np.isfinite(begin)
        cycles, phases = np.divmod(np.where(finite, begin, 0), cycle)
        edges = np.stack([phases, phases + count], 1).astype(int).ravel()
        ends.append(np.where(finite, extreme.reduceat(values, edges)[::2] + cycles * source.shift, begin))
    return ends[0], ends[1]


def look_ahead(reach: Reach) -> int:
    """The most input frames that a frame needs beyond the one in which it ends."""
    ends = -(-np.arange(1, len(reach.stop) + 1) * int(reach.shift) // len(reach.stop))
    return math.ceil(min(max((reach.stop - ends).max(), 0), UNBOUNDED))


def receptive_field(reach: Reach) -> int | None:
    """The most input frames from the first to the last that one frame needs; None if there is no bound."""
    return None if (reach.start == -INF).any() else math.ceil(max((reach.stop - reach.start).max(), 0))
