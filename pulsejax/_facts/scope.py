"""The lengths over which facts must hold.

Offline, positions are int32, so no input is longer than the `horizon`, at which some axis would overflow. A fact that
holds up to there is simply true. One that fails earlier, because the user's arithmetic wraps or rounds, is first done
without: the user's own operations then run at the coordinates. If that leaves the function unstreamable, it is planned
again, `trusting` such facts, and the first length at which one fails becomes the stream's limit.
"""

import functools
import math

import numpy as np

from pulsejax._errors import Line
from pulsejax._index.coords import Shape, T, coordinates, inside, time_axes
from pulsejax._index.expr import INF, Atom, Size, atoms, both, bounds, cells, has_product, leaves, within
from pulsejax._index.intervals import (
    INT32,
    Interval,
    critical_parts,
    interval,
    magnitude,
    numbers_in,
    unsaturated_parts,
)
from pulsejax._index.solve import greatest, least
from pulsejax._trace.domain import Domain, Limit

LARGEST_POSITION = 2**31 - 2**27  # leaves room for a step's own width and look-ahead
_WHOLE_FLOATS = 2**52  # intervals are floats, which round larger integers
_SHORTEST_LIMIT = 2**12  # a fact that fails sooner would make a useless stream


class Scope:
    def __init__(self, domain: Domain, steepest: int, trusting: bool) -> None:
        """`steepest` is the most elements that any axis has per unit of T."""
        self.domain, self.trusting = domain, trusting
        self.longest, self.limit = domain.longest, domain.limit
        self.horizon = max(int(min(domain.longest, LARGEST_POSITION // steepest)), domain.shortest)
        self.went_without = False
        count = math.ceil(4 * math.log2(self.horizon / domain.shortest)) + 2
        # Rung k stands for the lengths from the one before it up to its own.
        self.rungs = np.unique(np.geomspace(domain.shortest, self.horizon, count).round())

    def shorten(self, length: float, limit: Limit) -> None:
        if length < self.longest:
            self.longest, self.limit, self.horizon = length, limit, int(min(self.horizon, length))

    def relies_on(self, length: float, line: Line | None, limit: Limit, is_needed: bool = False) -> bool:
        """Whether to use a fact that holds up to `length`. One that `is_needed` is not first done without."""
        if length >= self.horizon:
            return True
        if length < max(_SHORTEST_LIMIT, self.domain.shortest):
            return False
        if not (self.trusting or is_needed):
            self.went_without = True
            return False
        self.shorten(length, limit._replace(line=line))
        return True

    def last_length(self, holds: np.ndarray) -> float:
        """The length up to which something `holds` on every rung."""
        failing = np.flatnonzero(~holds)
        return INF if not len(failing) else float(self.rungs[failing[0] - 1]) if failing[0] else 0

    def intervals(self, form: Size, shape: Shape) -> Interval:
        """Bounds of `form` over an array of `shape`, for each rung."""
        lo, hi = interval(form, _ranges(shape, (np.append(self.rungs[0], self.rungs[:-1]), self.rungs)))
        if any(atom.kind == "div" for atom in atoms(form)):  # a remainder is small, though both its terms are large
            lo, hi = np.maximum(lo, least(form)), np.minimum(hi, greatest(form))
        return np.broadcast_to(lo, self.rungs.shape), np.broadcast_to(hi, self.rungs.shape)

    def magnitudes(self, form: Size, shape: Shape) -> np.ndarray:
        return np.asarray(magnitude(self.intervals(form, shape)))

    def stays_within(self, form: Size, shape: Shape, limits: tuple[int, int]) -> float:
        """The length up to which `form` keeps to `limits`; inf if that is past the horizon."""
        return _stays_within(form, shape, limits, self.domain, self.horizon)

    def can_evaluate(self, form: Size, shape: Shape) -> bool:
        """Whether int32 arithmetic gives `form`, with data of a wider type clamped to int32.

        A comparison of two long positions overflows only near the horizon, and then the plan's clock stops short.
        """
        # A shifted position is divided as that position plus nearly the divisor.
        divisors = (atom.args[1] for atom in atoms(form) if atom.kind == "div" and not cells(atom.args[0]))
        if any(bounds(divisor)[1] > LARGEST_POSITION for divisor in divisors):
            return False
        parts = (*critical_parts(form), *unsaturated_parts(form), *numbers_in(form))
        return all(self.stays_within(part, shape, _room(part)) > self.horizon // 4 for part in parts)


def _room(part: Size) -> tuple[int, int]:
    """A step also evaluates positions before the start and past the end."""
    return INT32 if isinstance(part, int) or cells(part) else (-LARGEST_POSITION, LARGEST_POSITION)


def _ranges(shape: Shape, lengths: Interval) -> dict[Atom, Interval]:
    ranges = {T.atom: lengths}
    for axis in time_axes(shape):
        last = np.maximum(interval(shape[axis], {T.atom: lengths})[1] - 1, 0)
        ranges |= dict.fromkeys(leaves(coordinates(shape)[axis]), (0.0, last))
    return ranges


@functools.lru_cache(maxsize=16384)
def _stays_within(form: Size, shape: Shape, limits: tuple[int, int], domain: Domain, horizon: int) -> float:
    lo, hi = bounds(form)
    if limits[0] <= lo and hi <= limits[1]:
        return INF
    if all(abs(n) < _WHOLE_FLOATS for n in numbers_in(form)):
        quick = interval(form, _ranges(shape, (domain.shortest, horizon)))
        if max(limits[0], -_WHOLE_FLOATS) <= quick[0] and quick[1] <= min(limits[1], _WHOLE_FLOATS):
            return INF
    if has_product(form):
        return 0
    given = both(domain.condition, inside(coordinates(shape), shape))
    first = least(T, both(given, 1 - within(form, limits[0], limits[1] + 1)))
    return INF if first > horizon else first - 1
