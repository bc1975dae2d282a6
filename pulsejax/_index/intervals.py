"""Quick bounds of an expression, for many ranges of its variables at once, and what int32 can evaluate."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from pulsejax._index.expr import INF, Atom, Expr, Size, atoms, bounds, of_atom

Bound: TypeAlias = float | np.ndarray
Interval: TypeAlias = tuple[Bound, Bound]

INT32 = (-(2**31), 2**31 - 1)
_WIDE = 2**30


def interval(e: Size, ranges: Mapping[Atom, Interval]) -> Interval:
    """Bounds of `e` while the variables in `ranges` keep to theirs."""
    known = dict(ranges)

    def of(e: Size) -> Interval:
        if not isinstance(e, Expr):
            return float(e), float(e)
        lo: Bound = float(e.const)
        hi: Bound = float(e.const)
        for atom, c in e.terms:
            least, most = known[atom] if c > 0 else known[atom][::-1]
            lo, hi = lo + float(c) * least, hi + float(c) * most
        return lo, hi

    for atom in atoms(e):
        if atom not in known:
            lo, hi = _of_atom(atom, [of(arg) for arg in atom.args if atom.kind != "cell"])
            known[atom] = np.maximum(lo, float(atom.lo)), np.minimum(hi, float(atom.hi))
    return of(e)


def _of_atom(atom: Atom, args: list[Interval]) -> Interval:
    if atom.kind == "div":
        return np.floor(args[0][0] / args[1][0]), np.floor(args[0][1] / args[1][0])
    if atom.kind == "select":
        return np.minimum(args[1][0], args[2][0]), np.maximum(args[1][1], args[2][1])
    if atom.kind == "product":
        with np.errstate(invalid="ignore"):
            corners = np.broadcast_arrays(*(np.multiply(a, b) for a in args[0] for b in args[1]))
        return np.nanmin(corners, 0, initial=INF), np.nanmax(corners, 0, initial=-INF)
    return -INF, INF


def magnitude(limits: Interval) -> Bound:
    return np.maximum(np.abs(limits[0]), np.abs(limits[1]))


class Comparison(NamedTuple):
    """`sign * wide + rest >= 0`, which must run as a comparison of two sides: the sum could overflow."""

    sign: int
    wide: Expr
    rest: Size


def _holds_data_beyond(atom: Atom, limit: int) -> bool:
    """Positions have no finite bound, so a large finite one belongs to data that may fill its dtype."""
    return any(limit < max(-leaf.lo, leaf.hi) < INF for leaf in atom.leaves) and max(-atom.lo, atom.hi) > limit


def as_comparison(e: Size) -> Comparison | None:
    for atom, c in e.terms if isinstance(e, Expr) else ():
        if abs(c) == 1 and _holds_data_beyond(atom, _WIDE):
            return Comparison(c, of_atom(atom), e - c * of_atom(atom))
    return None


def critical_parts(e: Size) -> Iterator[Size]:
    """The parts of `e` that must fit int32 for `e` to be right modulo 2**32. Sums and products may wrap."""
    for atom in atoms(e):
        if atom.kind in ("div", "ge"):
            comparison = as_comparison(atom.args[0]) if atom.kind == "ge" else None
            yield from (atom.args[0],) if comparison is None else _sides(comparison)


def _sides(comparison: Comparison) -> Iterator[Size]:
    """Data that was clamped to int32 compares rightly only with a number between the two ends."""
    other = -comparison.sign * comparison.rest
    lo, hi = bounds(comparison.wide)
    yield from (other - 1, other + 1) if lo < INT32[0] or hi > INT32[1] else (other,)
    yield from _computed(comparison.wide)


def _computed(e: Size) -> Iterator[Size]:
    """What `e` may select that is not data as it came, and so may have wrapped around."""
    atom = next((atom for atom, _ in e.terms if e is of_atom(atom)), None) if isinstance(e, Expr) else None
    if atom is not None and atom.kind == "select":
        for branch in atom.args[1:]:
            yield from _computed(branch)
    elif atom is None or atom not in atom.leaves:
        yield e


def numbers_in(e: Size) -> Iterator[int]:
    """Its constants, coefficients and divisors."""
    for part in (e, *(arg for atom in atoms(e) if atom.kind != "cell" for arg in atom.args)):
        yield from (part.const, *(c for _, c in part.terms)) if isinstance(part, Expr) else (part,)


def unsaturated_parts(e: Size) -> Iterator[Size]:
    """Data wider than int32 is clamped to it. That changes no comparison or selection, but these sums would."""
    for part in (e, *(arg for atom in atoms(e) if atom.kind in ("select", "product") for arg in atom.args)):
        for atom, _ in part.terms if isinstance(part, Expr) else ():
            if _holds_data_beyond(atom, 2**31) and part is not of_atom(atom):
                yield of_atom(atom)
