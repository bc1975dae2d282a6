"""How far the clock may count in int32, and whether it may then step back by a whole cycle."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pulsejax._facts.scope import LARGEST_POSITION
from pulsejax._index.coords import unending
from pulsejax._index.expr import INF, Expr, Size, atoms, eventually, ge, period, slope
from pulsejax._index.intervals import INT32, critical_parts, interval
from pulsejax._index.solve import greatest, least
from pulsejax._ir.ops import Elapsed
from pulsejax._ir.steps import Grid, Read, Tick, Tiles

_LONGEST_CYCLE = 2**16


class Clock(NamedTuple):
    horizon: int  # the most pulses that it counts
    cycle: int  # after this many pulses, a late step's grids repeat
    repeats: bool  # False if some grid grows with the clock, so that the horizon ends the stream


def formulas(tiles: Tiles) -> Iterator[Size]:
    """Past the horizon `Elapsed` stands still, which is right: offline has no longer input."""
    for key, tile in tiles.items():
        if not (isinstance(key, Read) and isinstance(key.value.op, Elapsed)):
            yield from (grid.formula for grid in tile.inputs if isinstance(grid, Grid))


def find_clock(listings: Iterable[tuple[Tick, Tiles]], pulse: int, modulus: int, longest: float) -> Clock:
    found = {(tick.clock, formula) for tick, tiles in listings for formula in formulas(tiles)}
    steepest, cycle, absolute = pulse, modulus, False
    for clock, formula in found:
        parts = [formula, *(arg for atom in atoms(formula) for arg in atom.args)]
        steepest = max(
            [steepest, *(abs(c) for e in parts if isinstance(e, Expr) for a, c in e.terms if a is clock.atom)]
        )
        late = eventually(formula, clock)
        drifts = [late, *(atom.args[0] for atom in atoms(late) if atom.kind == "ge")]
        absolute |= any(slope(e, clock) != 0 for e in drifts)
        cycle = math.lcm(cycle, period(late, clock))
    horizon = LARGEST_POSITION // steepest
    for clock, formula in found:  # a large offset takes some of the room
        while horizon > 1 and not fits_int32(formula, clock, min(horizon, longest // pulse + 1)):
            horizon //= 2
    repeats = not absolute and longest == INF and cycle <= min(_LONGEST_CYCLE, horizon // 2)
    return Clock(horizon, cycle, repeats and all(_has_settled(*pair, horizon - 2 * cycle) for pair in found))


def _has_settled(clock: Expr, formula: Size, pulses: int) -> bool:
    """Whether every comparison that drifts with the clock is, by then, decided as it will stay."""
    for atom in atoms(unending(formula)):
        if atom.kind == "ge" and (rate := slope(atom.args[0], clock)):
            lo, hi = interval(atom.args[0], {clock.atom: (pulses, pulses)})
            is_decided = lo >= 0 if rate > 0 else hi < 0
            if not is_decided:
                return False
    return True


def fits_int32(formula: Size, clock: Expr, most: float) -> bool:
    for part in critical_parts(unending(formula)):
        lo, hi = interval(part, {clock.atom: (clock.lo, most)})
        if lo < INT32[0] or hi > INT32[1]:
            so_far = ge(int(most), clock)
            if least(part, so_far) < INT32[0] or greatest(part, so_far) > INT32[1]:
                return False
    return True
