"""Reductions over the whole past whose terms factor into a part of the query, a part of the key and a decay.

Such a reduction needs no cache. Its keys are cut at a lag: the few nearer ones, on which masks and bonuses may
differ, stay an ordinary window, and each term of the rest becomes a recurrence (`terms.py`, then `decay.py`).

That is algebra of real numbers. So it is done only in floats with float32's range, sums that could cancel are not
taken apart, and the stream is flagged where a factor is so large that either order of the products might overflow.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from pulsejax._errors import PulsifyError
from pulsejax._facts import masks
from pulsejax._index.coords import Shape, T, at, coordinates, inside, time_axes
from pulsejax._index.expr import INF, Size, both, either, ge, leaves, lt, of_atom
from pulsejax._index.solve import greatest, least
from pulsejax._ir import ops
from pulsejax._ir.monoids import Monoid, is_float, is_inexact
from pulsejax._ir.ops import KEY
from pulsejax._ir.steps import UNBOUNDED, Check, Flag, frames_per_pulse
from pulsejax._ir.values import Case, Need, Value, ancestors
from pulsejax._plan.maker import Maker
from pulsejax._rules.decay import Past, Recurrent
from pulsejax._rules.terms import (
    Element,
    Expander,
    Inseparable,
    Log,
    Term,
    Undecided,
    has_wide_range,
    is_complex,
    only_moves,
)

_MOST_CONDITIONS = 3
_NO_WEIGHT = -800  # the exponential of this is zero in every dtype
_MOST_NEAR_KEYS = 2**16


def _relies_on_a_fill(needs: Sequence[Need], dropped: Sequence[Case]) -> bool:
    """Whether keys are left out for a finite fill, which the data may outweigh."""
    if all(case.exact and case.number in (0, -INF) for case in dropped):
        return False
    bands = ancestors([need.value for need in needs], through=lambda x: len(x.axes) > 1)
    return any(case.excluded and case.number > -INF for x in bands if len(x.axes) > 1 for case in x.facts.cases)


def if_factoring(b: Maker, op: ops.Reduce, shape: Shape, dtype: Any, dropped: Sequence[Case]) -> Value | None:
    """`dropped` are the cases in which a key was taken to change nothing."""
    b.could_factor = b.could_factor or _least_lag(op, shape, dtype) is not None
    y = over_the_past(b, op, shape, dtype) if b.factoring else None
    if y is None or not _relies_on_a_fill(op.needs, dropped):
        return y
    try:
        outweighed = _outweighed(b, op, y)
    except (Inseparable, Undecided):
        return None
    checked = b.pointwise("mul", y, b.scalar(1, dtype))  # `y` may have a check of its own
    b.checks[checked] = Check(outweighed, Flag.FILL_OUTWEIGHED)
    return checked


def _outweighed(b: Maker, op: ops.Reduce, y: Value) -> Value:
    """Where the keys that were left out would count. Their exponent must be a fill, shifted by the query alone."""
    query, exists = _pairs(op, y.shape)
    past = Past(y.shape, query, op.size, 0, ())
    found = list(_terms(b, op, past, both(b.domain.condition, exists, 1 - op.live), y.dtype))
    if len({term.logs for term, _ in found}) != 1 or not is_float(y.dtype) or found[0][0].is_complex:
        raise Inseparable
    level, others = b.scalar(0, y.dtype), {KEY.atom, *(atom for x in found[0][0].summed for atom in leaves(x))}
    for number, of, scale in found[0][0].logs:
        if isinstance(of, int) and not scale:
            x = b.scalar(of, y.dtype)
        elif isinstance(of, Element) and not scale and not any(leaves(e) & others for e in of.where):
            x = b.cast(b.view(of.value, y.shape, of.where), y.dtype)
        else:
            raise Inseparable
        level = b.pointwise("add", level, b.pointwise("mul", x, b.scalar(number.real, y.dtype)))
    if op.monoid is Monoid.MAX:
        return b.pointwise("gt", level, y, dtype=bool)
    if not level.axes:
        raise Inseparable
    return b.pointwise("gt", level, b.scalar(_NO_WEIGHT, y.dtype), dtype=bool)


def _pairs(op: ops.Reduce, shape: Shape) -> tuple[Size, Size]:
    """The query's position, and that both it and the key exist."""
    xs = coordinates(shape)
    return xs[time_axes(shape)[0]], both(inside(xs, shape), lt(KEY, op.size))


def _least_lag(op: ops.Reduce, shape: Shape, dtype: Any) -> int | None:
    """How far the latest key is behind its query, for a reduction of a suitable kind that has no earliest."""
    is_suitable = is_inexact(dtype) if op.monoid is Monoid.SUM else op.monoid is Monoid.MAX and is_float(dtype)
    rates = [frames_per_pulse(shape[axis], 1) for axis in time_axes(shape)]
    if not is_suitable or not has_wide_range(dtype) or rates != [frames_per_pulse(op.size, 1)]:
        return None
    query, exists = _pairs(op, shape)
    if greatest(query - KEY, both(exists, op.live)) < UNBOUNDED:
        return None
    nearest = least(query - KEY, both(exists, op.live))
    return int(nearest) if abs(nearest) <= _MOST_NEAR_KEYS else None


def over_the_past(b: Maker, op: ops.Reduce, shape: Shape, dtype: Any) -> Value | None:
    """The reduction with a state of constant size; None if it has a window anyway, or does not factor."""
    if (nearest := _least_lag(op, shape, dtype)) is None:
        return None
    query, exists = _pairs(op, shape)
    gap = query - KEY
    lag = nearest
    while True:
        past = Past(shape, query, op.size, lag, ())
        try:
            terms = list(_terms(b, op, past, both(b.domain.condition, exists, ge(gap, lag)), dtype))
            parts = [Recurrent(b, op.monoid, term, region, dtype).result() for term, region in terms]
            break
        except Inseparable:
            return None
        except Undecided as undecided:
            sides = undecided.condition, 1 - undecided.condition
            reach = min(greatest(gap, both(exists, side)) for side in sides)
            if not lag <= reach < _MOST_NEAR_KEYS:
                return None
            lag = int(reach) + 1
    parts = [
        b.pointwise("real", y, dtype=jnp.finfo(y.dtype).dtype) if is_complex(y) and is_float(dtype) else y
        for y in parts
    ]
    parts = [b.cast(y, dtype) for y in parts] + ([_near(b, op, past, dtype)] if lag > nearest else [])
    join = functools.partial(b.pointwise, "add" if op.monoid is Monoid.SUM else "max")
    return functools.reduce(join, parts) if parts else None


def _terms(b: Maker, op: ops.Reduce, past: Past, given: Size, dtype: Any) -> Iterator[tuple[Term, Past]]:
    """Each term, with the conditions on the query alone and on the key alone under which it is one."""
    expander = Expander(b, past.query, both(given, *past.conditions))
    outer = {atom for e in (*coordinates(past.shape), KEY, T) for atom in leaves(e)}
    try:
        if op.monoid is Monoid.MAX:
            logs = expander.logs(*op.needs[0][:2])
            terms = [] if Log(-INF, 1) in logs else [Term(logs=tuple(logs))]
        else:
            free = {atom for need in op.needs for e in need.where for atom in leaves(e)} - outer
            summed = tuple(map(of_atom, sorted(free, key=lambda atom: atom.rank)))
            terms = expander.summed_product(op.needs, summed, not is_float(dtype))
    except Undecided as undecided:
        condition = undecided.condition
        if expander.sides(condition) == 2:
            raise
        if len(past.conditions) == _MOST_CONDITIONS or any(a.kind == "var" for a in leaves(condition) - outer):
            raise Inseparable from None
        for side in (condition, 1 - condition):
            yield from _terms(b, op, past._replace(conditions=(*past.conditions, side)), given, dtype)
    else:
        yield from ((term, past) for term in terms)


def _near(b: Maker, op: ops.Reduce, past: Past, dtype: Any) -> Value:
    """The reduction over the keys that the recurrences leave."""
    needs = list(op.needs)
    k, (band, where, _) = next((k, need) for k, need in enumerate(needs) if len(need.value.axes) == 2)
    is_near = lt(band.coords[where.index(past.query)] - band.coords[where.index(KEY)], past.lag)
    nothing = b.scalar(op.monoid.identity(band.dtype), band.dtype)
    needs[k] = Need(b.choose(band.shape, [(is_near, band), (1 - is_near, nothing)], kept=True), where)
    live = both(op.live, lt(past.query - KEY, past.lag))
    return b.add(ops.reduction(op.monoid, op.node, needs, op.size, live, None), past.shape, dtype)


def segments(b: Maker, monoid: Monoid, x: Value, axis: int, refusal: PulsifyError) -> Value:
    """A running sum or product down a band, in which each column is one stream's frames from near the diagonal on."""
    b.could_factor = True
    if not b.factoring or monoid not in (Monoid.SUM, Monoid.PRODUCT) or len(x.axes) != 2:
        raise refusal
    row, (column,) = x.coords[axis], (x.coords[a] for a in x.axes if a != axis)
    cases = masks.cases_of(x.facts)
    blank = either(*(case.when for case in cases if case.exact and case.number == monoid.identity(x.dtype)))
    first = least(row - column, both(b.given(x.shape), 1 - blank))
    if not 0 <= first < _MOST_NEAR_KEYS:
        raise refusal
    where = tuple(KEY if e is column else e for e in x.coords)
    expander = Expander(b, row, both(at(b.given(x.shape), x.shape, where), ge(row - KEY, int(first))))
    frames = x
    try:
        while expander.is_joint(frames, where):
            if not only_moves(frames) or (source := expander.copied(frames, where)) is None:
                raise refusal
            frames, where, _ = source
    except (Inseparable, Undecided):
        raise refusal from None
    if len(frames.axes) != 1 or where[frames.axes[0]] is not row or expander.sides(*where) != 1:
        raise refusal
    op = ops.Segments((Need(frames, where),), monoid, axis, column + int(first) - 1)
    value = b.add(op, x.shape, x.dtype)
    b.uncomputed[value] = 1, refusal
    return value
