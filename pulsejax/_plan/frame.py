"""One step, as its operations see it: the clock, how wide it is, and whether the stream's end is known."""

import dataclasses
import functools
from fractions import Fraction

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import Shape, T, at_length, coordinates, time_axes
from pulsejax._index.expr import (
    INF,
    Expr,
    Size,
    both,
    bounds,
    eventually,
    ge,
    leaves,
    lt,
    of_atom,
    slope,
    substitute,
    unbounded,
    var,
    within,
)
from pulsejax._index.solve import greatest, least
from pulsejax._plan.values import Span, Spans, Value
from pulsejax._trace.sample import Domain

UNBOUNDED = 2**26  # a reach of this many frames counts as having no bound


def frames_per_pulse(size: Size, pulse: int) -> Fraction:
    return (slope(eventually(size, T), T) or Fraction(0)) * pulse


@dataclasses.dataclass(frozen=True)
class Frame:
    pulse: int
    domain: Domain
    cached: int | None  # the bound on T, if the user allowed keeping that many frames
    unused: frozenset[tuple[Value, int]]  # branches of a Choose that no output needs
    width: int = 1  # in pulses
    last: int | None = None  # at the end of a stream: the most real input frames that this step may hold
    earliest: int = 0  # negative for the frames that exist before any input does

    @functools.cached_property
    def clock(self) -> Expr:
        """The pulses before this step."""
        return unbounded("n", self.earliest)

    @functools.cached_property
    def rest(self) -> Size:
        """The real input frames of a last step."""
        return var("rest", 0, self.last or 0)

    @functools.cached_property
    def given(self) -> Size:
        return 1 if self.last is None else self.resolve(self.domain.condition)

    def rate(self, size: Size) -> Fraction:
        return frames_per_pulse(size, self.pulse)

    def resolve(self, e: Size) -> Size:
        """`e` in this step. Before the end, the planner has shown that every T gives what a huge T gives."""
        return eventually(e, T) if self.last is None else substitute(e, {T: self.pulse * self.clock + self.rest})

    def positions(self, shape: Shape, spans: Spans) -> Shape:
        """The coordinates of a tile's elements, in the tile's own coordinates `u`."""
        placed = dict(zip(time_axes(shape), spans, strict=True))
        sizes = tuple(placed[axis].size if axis in placed else n for axis, n in enumerate(shape))
        return tuple(u + placed[axis].start if axis in placed else u for axis, u in enumerate(coordinates(sizes, "u")))

    def exists(self, shape: Shape, spans: Spans) -> Size:
        xs = self.positions(shape, spans)
        return self.resolve(both(*(within(xs[axis], 0, shape[axis]) for axis in time_axes(shape))))

    def is_static(self, e: Size) -> bool:
        return all(atom.name.startswith("u") for atom in leaves(e))

    def cover(self, e: Size, given: Size, size: Size, reader: Value) -> list[Span]:
        """Spans of an axis of `size` that hold every value `e` takes where `given` holds.

        That is one window, or the first frames of the stream and then a window.
        """
        given = both(self.given, given)
        moving = {atom for e in (self.clock, self.rest, T) for atom in leaves(e)}
        origin = substitute(e, {of_atom(atom): 0 for atom in leaves(e) - moving})
        if not leaves(e - origin) & moving and (span := _around(e, origin, 1)):
            return [span]
        rates = (slope(eventually(e, self.clock), self.clock), self.rate(size))
        bases = [rate.numerator * self.clock // rate.denominator for rate in rates if rate is not None]
        for base in [*bases, 0, origin]:
            if span := _around(e, base, given):
                return [span]
        for base in bases:
            head = greatest(e, both(given, lt(e, base - UNBOUNDED))) + 1
            if 0 < head < UNBOUNDED and (span := _around(e, base, both(given, ge(e, int(head))))):
                return [Span(0, int(head)), span]
        return [Span(0, self.capacity(size, reader))]

    def capacity(self, size: Size, reader: Value) -> int:
        """The most frames that an axis can have, for a reader that reaches all of them."""
        if self.cached is None:
            raise PulsifyError(
                f"{reader.name} reads frames from arbitrarily far back.",
                Reason.MEMORY,
                [reader.line],
                "Pass max_length to keep them in a cache of that size, or limit how far back it looks\n"
                "(a sliding window in the mask, jnp.clip on the index).",
            )
        return max(at_length(size, self.cached), 1)


def _around(e: Size, base: Size, given: Size) -> Span | None:
    offset = e - base
    plain = given == 1 and all(atom.kind == "var" for atom, _ in getattr(offset, "terms", ()))
    lo, hi = bounds(offset) if plain else (least(offset, given), greatest(offset, given))
    if hi == -INF:
        return Span(base, 1)
    return Span(base + int(lo), int(hi - lo) + 1) if hi - lo < UNBOUNDED else None
