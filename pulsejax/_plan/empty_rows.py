"""Softmax rows that see no key. Under a finite fill they average the whole sequence, which cannot stream."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import T, at, at_length, inside
from pulsejax._index.expr import (
    INF,
    Size,
    both,
    cells,
    either,
    leaves,
    mentions,
    slope,
    substitute,
    unbounded,
    within,
)
from pulsejax._index.solve import greatest, least, possible
from pulsejax._plan import meaning
from pulsejax._plan.builder import Builder
from pulsejax._plan.reduce import KEY, Reduce
from pulsejax._plan.values import Value, ancestors

_MOST_ALTERNATIVES = 6


def check_rows(b: Builder, values: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """Refuse rows that positions alone leave empty. Returns flags that the run must watch for the others."""
    maxima = [v for v in values if isinstance(v.op, Reduce) and v.op.fill is not None]
    _check_softmax_use(values, maxima)
    empty = {v: when for v in maxima if possible(_given(b, v), when := _empty(b, v, values))}
    if empty and not _reaches(b, values, outputs, empty):
        maxima = [v for v in maxima if v not in empty]
    for value in maxima:
        if value in empty and (row := _surely_empty_row(b, value)) is not None:
            raise PulsifyError(
                f"query {row} sees no key, so under a finite mask fill it averages the whole sequence.",
                Reason.FUTURE,
                [value.line],
                "Let every query see itself, or mask the weights again after the softmax.",
            )
    flags = []
    for value in maxima:
        b.eqn, level = value.eqn, np.asarray(value.op.fill / 2, value.dtype)  # type: ignore[attr-defined]
        flags.append(b.pointwise(functools.partial(jnp.greater_equal, level), value, dtype=bool))
    return flags


def _check_softmax_use(values: Sequence[Value], maxima: Sequence[Value]) -> None:
    """An added fill counts as exclusion only before a softmax, which subtracts the maximum from the scores."""
    shifts = [v.op.needs[-1].value for v in values if v.name == "sub" and len(v.axes) > 1 and v.op.needs]
    subtracted = set(ancestors(shifts, through=lambda value: not isinstance(value.op, Reduce)))
    for value in maxima:
        if value not in subtracted and not all(case.exact for case in value.op.needs[0].value.meaning.cases):
            raise PulsifyError(
                "a masked key may still hold this maximum, because the fill is only added to it.",
                Reason.FUTURE,
                [value.line],
                "Mask with jnp.where(mask, scores, -jnp.inf).",
            )


def _given(b: Builder, value: Value) -> Size:
    return both(b.domain.condition, inside(value.coords, value.shape))


def _empty(b: Builder, value: Value, values: Sequence[Value]) -> Size:
    """A condition that every empty row meets: it sees none of a few likely keys."""
    op = value.op
    assert isinstance(op, Reduce)
    keys: list[Size] = [0]
    for axis in value.axes:
        ratio = (slope(op.size, T) or 0) / (slope(value.shape[axis], T) or 1)
        own = value.coords[axis] * ratio.numerator // ratio.denominator  # type: ignore[union-attr]
        reach = [bound(KEY - own, op.live) for bound in (least, greatest)]
        keys = [own + int(k) for k in dict.fromkeys([0, -1, 1, *reach]) if abs(k) < INF] + keys
    empty: Size = 1
    for key in keys:
        if possible(_given(b, value), empty):
            empty = both(empty, 1 - both(within(key, 0, op.size), substitute(op.live, {KEY: key})))
    # The user's own `mask.any(axis)` says exactly whether the row is empty.
    ours = _signature(value)
    for other in values:
        if (
            isinstance(other.op, Reduce)
            and other.op.kind == "reduce_or"
            and (theirs := _signature(other)).mask is ours.mask
        ):
            renamed = substitute(meaning.own_cell(other), dict(zip(theirs.coords, ours.coords, strict=True)))
            if all(x in theirs.coords or x == 0 for x in other.coords):
                empty = both(empty, 1 - renamed)
    return empty


class _Signature(NamedTuple):
    mask: Size  # with the coordinates that it uses renamed in order
    coords: list[Size]


def _signature(value: Value) -> _Signature:
    live = value.op.live  # type: ignore[attr-defined]
    used = [x for x in value.coords if mentions(live, x)]
    return _Signature(substitute(live, {x: unbounded(f"s{k}", 0) for k, x in enumerate(used)}), used)


def _surely_empty_row(b: Builder, value: Value) -> int | None:
    op = value.op
    assert isinstance(op, Reduce)
    if len(value.axes) != 1:
        return None
    length = b.domain.nearest(int(min(b.longest, 2**16 + b.domain.shortest)), -1)
    rows = at_length(value.shape[value.axes[0]], length)
    for row in dict.fromkeys([*range(min(rows, 16)), *range(max(rows - 16, 0), rows)]):
        here = {value.coords[value.axes[0]]: row, T: length}
        if not possible(substitute(both(op.live, within(KEY, 0, op.size)), here)):
            return row if row < 16 else row - rows
    return None


def _reaches(b: Builder, values: Sequence[Value], outputs: Sequence[Value], empty: dict[Value, Size]) -> bool:
    """Follow, as conditions on each value's coordinates, where it may differ from offline."""
    spoiled: dict[Value, list[Size]] = {}
    for value in values:
        found = [both(empty[value], meaning.own_cell(value, (0, 1)))] if value in empty else []
        if any(need.value in spoiled for need in value.op.needs):
            taken = [c for need in value.op.needs for c in spoiled.get(need.value, ())]
            for need in value.needs_at(value.coords, *taken):
                # Weights that are only assumed to be zero are not, in an empty row.
                trusted = all(case.exact for case in need.value.meaning.cases) and not _uses(b, need.when, spoiled)
                when = need.when if trusted else 1
                found += [both(when, at(c, need.value.shape, need.where)) for c in spoiled.get(need.value, ())]
        if found:
            constant = either(*(c.when for c in value.meaning.cases if c.exact and not _uses(b, c.when, spoiled)))
            found = [
                c
                for c in dict.fromkeys(_narrowed(c, 1 - constant, *_unseen(b, c, value, empty)) for c in found)
                if possible(_given(b, value), c)
            ]
            found = [c for k, c in enumerate(found) if not any(_implies(c, d) for d in found[:k])]
        if found:
            vague = value.op.remembers or len(found) > _MOST_ALTERNATIVES or any(len(leaves(c)) > 24 for c in found)
            spoiled[value] = [1] if vague else found
    return any(output in spoiled for output in outputs)


def _unseen(b: Builder, spoiled: Size, value: Value, empty: dict[Value, Size]) -> Iterator[Size]:
    """A maximum's own cell marks its row as empty. Such a row does not see the key that an element of scores is for."""
    for mark in cells(spoiled) if len(value.axes) > 1 else ():
        if (row := b.values[mark.name]) in empty and isinstance(row.op, Reduce):
            for axis in value.axes:
                if value.shape[axis] is row.op.size and value.coords[axis] not in mark.args:
                    place = dict(zip(row.coords, mark.args, strict=True)) | {KEY: value.coords[axis]}
                    yield 1 - substitute(row.op.live, place)


def _narrowed(condition: Size, *facts: Size) -> Size:
    return both(condition, *(fact for fact in facts if not _implies(condition, fact)))


def _implies(a: Size, b: Size) -> bool:
    return not possible(a, 1 - b)


def _uses(b: Builder, e: Size, spoiled: dict[Value, list[Size]]) -> bool:
    return any(b.values[atom.name] in spoiled for atom in cells(e))
