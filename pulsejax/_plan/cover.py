"""The spans of an axis that a tile reads."""

from fractions import Fraction

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import T, at_length
from pulsejax._index.expr import INF, Expr, Size, both, bounds, eventually, ge, leaves, lt, of_atom, slope, substitute
from pulsejax._index.solve import greatest, least
from pulsejax._ir.steps import UNBOUNDED, Span, Tick
from pulsejax._ir.values import Value


def cover(tick: Tick, e: Size, given: Size, size: Size, reader: Value) -> list[Span]:
    """Spans of an axis of `size` that hold every value `e` takes where `given` holds.

    That is one window, or the first frames of the stream and then a window, or failing those the whole axis.
    """
    given = both(tick.given, given)
    moving = {atom for e in (tick.reached(Fraction(1)), tick.rest, T) for atom in leaves(e)}
    origin = substitute(e, {of_atom(atom): 0 for atom in leaves(e) - moving})
    # An axis that does not grow, such as the padding up to a multiple, may be far shorter than the tile.
    if tick.rate(size) and not leaves(e - origin) & moving and (span := _around(e, origin, 1)):
        return [span]
    rates = (slope(eventually(e, tick.clock), tick.clock), tick.rate(size))
    bases = [tick.reached(rate) for rate in rates if rate is not None]
    for base in [*bases, 0, origin]:
        if span := _around(e, base, given):
            return [span]
    for base in bases:
        head = greatest(e, both(given, lt(e, base - UNBOUNDED))) + 1
        if 0 < head < UNBOUNDED and (span := _around(e, base, both(given, ge(e, int(head))))):
            return [Span(0, int(head)), span]
    return [Span(0, capacity(tick, size, reader))]


def capacity(tick: Tick, size: Size, reader: Value) -> int:
    """The most frames that an axis can have, for a reader that reaches all of them."""
    if tick.capacity is None:
        raise PulsifyError(
            f"{reader.name} reads frames from arbitrarily far back.",
            Reason.MEMORY,
            [reader.line],
            "Pass max_length to keep them in a cache of that size, or limit how far back it looks\n"
            "(a sliding window in the mask, jnp.clip on the index).",
        )
    return max(at_length(size, tick.capacity), 1)


def _around(e: Size, base: Size, given: Size) -> Span | None:
    offset = e - base
    plain = given == 1 and (not isinstance(offset, Expr) or all(atom.kind == "var" for atom, _ in offset.terms))
    lo, hi = bounds(offset) if plain else (least(offset, given), greatest(offset, given))
    if hi == -INF:
        return Span(base, 1)
    return Span(base + int(lo), int(hi - lo) + 1) if hi - lo < UNBOUNDED else None
