"""Which elements of a tile hold what they do offline. The rest are arbitrary, and nothing needs them."""

import functools

from pulsejax._index.coords import T, at
from pulsejax._index.expr import Size, both, ge, lt, slope
from pulsejax._ir.monoids import is_inexact
from pulsejax._ir.ops import Index, Map, is_made_by
from pulsejax._ir.steps import Grid, Read, Tick
from pulsejax._plan.delays import Delays
from pulsejax._plan.tiles import aligned_reads, is_ready


class Presence:
    def __init__(self, delays: Delays, tick: Tick, is_shared: bool) -> None:
        """A tile that `is_shared` serves every step, so an element is absent only if it is so in all of them."""
        self.delays, self.tick, self.is_shared = delays, tick, is_shared
        self._known = functools.cache(self._known_so_far)

    def of(self, read: Read) -> Size:
        tick, value = self.tick, read.value
        xs = tick.positions(value.shape, read.spans)
        if self.is_shared:
            sides = [tick.resolve(e) for a in value.axes for e in (ge(xs[a], 0), lt(xs[a], value.shape[a]))]
            return both(*(side for side in sides if tick.is_static(Grid(side, read.shape))))
        if (known := self._known(read) if tick.last is None else frozenset()) is None:
            return 0
        arrived = [lt(xs[axis], stop) for axis, stop in known]
        return both(tick.exists(value.shape, read.spans), is_ready(value, tick, self.delays), *arrived)

    def _known_so_far(self, read: Read) -> frozenset[tuple[int, Size]] | None:
        """Time axes, and the position from which on their frames are still to come. None if all need the length."""
        tick, value, op = self.tick, read.value, read.value.op
        if value.facts.cases:  # a masked element counts as the mask's number, whatever it was made from
            return frozenset()
        if isinstance(op, Index):
            formula = tick.resolve(at(op.formula, value.shape, tick.positions(value.shape, read.spans)))
            return None if slope(formula, T) else frozenset()
        if value in self.delays.delay:
            stop = self.delays.rate(value) * (tick.clock + tick.width) - self.delays.delay[value]
            return frozenset({(value.axes[0], stop)} if is_inexact(value.dtype) else ())
        if not isinstance(op, Map) or is_made_by(value, "select_n") or value.dtype is None:
            return frozenset()
        stops: set[tuple[int, Size]] = set()
        for need, operand in zip(op.needs, aligned_reads(value, read.spans), strict=True):
            if (known := self._known(operand) if operand.value.axes else frozenset()) is None:
                return None
            stops |= {(value.coords.index(need.where[axis]), stop) for axis, stop in known}
        return frozenset(stops)
