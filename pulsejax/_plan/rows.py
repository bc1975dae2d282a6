"""Softmax rows that see no key. Under a finite fill they average the whole sequence, which cannot stream."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pulsejax._errors import PulsifyError, Reason
from pulsejax._facts.integers import own_cell
from pulsejax._index.coords import T, at, at_length
from pulsejax._index.expr import INF, Size, both, cells, either, leaves, mentions, slope, substitute, unbounded, within
from pulsejax._index.solve import greatest, least, possible
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.ops import KEY, Recurrence, Reduce, is_made_by
from pulsejax._ir.steps import Check, Flag
from pulsejax._ir.values import Value, ancestors
from pulsejax._plan.maker import Maker

_MOST_ALTERNATIVES = 6


def check_rows(b: Maker, outputs: Sequence[Value]) -> list[Check]:
    """Refuse rows that positions alone leave empty. Returns what the run must watch for the others."""
    values = ancestors(outputs)
    fills = {v: v.op.fill for v in values if isinstance(v.op, Reduce) and v.op.fill is not None}
    shifts = _subtracted(values)
    for value in fills:
        if value not in shifts and not all(case.exact for case in value.operands[0].facts.cases):
            raise PulsifyError(
                "a masked key may still hold this maximum, because the fill is only added to it.",
                Reason.FUTURE,
                [value.line],
                "Mask with jnp.where(mask, scores, -jnp.inf).",
            )
    empty = {v: when for v in fills if possible(b.given(v.shape), when := _empty(b, v, values))}
    harmless = empty if empty and not _reaches(b, values, outputs, empty) else {}
    checks = []
    for value, fill in fills.items():
        if value in harmless:
            continue
        if value in empty and (row := _surely_empty_row(b, value)) is not None:
            raise PulsifyError(
                f"query {row} sees no key, so under a finite mask fill it averages the whole sequence.",
                Reason.FUTURE,
                [value.line],
                "Let every query see itself, or mask the weights again after the softmax.",
            )
        # A softmax needs room between its maximum and the fill. A plain maximum need only exceed it.
        b.eqn, level = value.eqn, b.scalar(fill / 2 if value in shifts else fill, value.dtype)
        is_empty = b.pointwise("le", value, level, dtype=bool)
        for which, k in b.branches.get(value, ()):
            is_empty = b.pointwise("and", is_empty, b.pointwise("eq", which, b.scalar(k, which.dtype), dtype=bool))
        checks.append(Check(is_empty, Flag.EMPTY_ROW))
    return checks


def _subtracted(values: Sequence[Value]) -> set[Value]:
    """The reductions that are subtracted from a band, as a softmax does with its maximum."""
    shifts = [v.operands[-1] for v in values if is_made_by(v, "sub") and len(v.axes) > 1]
    return set(ancestors(shifts, through=lambda value: not isinstance(value.op, Reduce)))


def _reduction(value: Value) -> Reduce:
    assert isinstance(value.op, Reduce)
    return value.op


def _empty(b: Maker, value: Value, values: Sequence[Value]) -> Size:
    """A condition that every empty row meets: it sees none of a few likely keys."""
    op = _reduction(value)
    keys: list[Size] = [0]
    for axis in value.axes:
        ratio = (slope(op.size, T) or 0) / (slope(value.shape[axis], T) or 1)
        own = value.coords[axis] * ratio.numerator // ratio.denominator  # type: ignore[union-attr]
        reach = [bound(KEY - own, op.live) for bound in (least, greatest)]
        keys = [own + int(k) for k in dict.fromkeys([0, -1, 1, *reach]) if abs(k) < INF] + keys
    empty: Size = 1
    for key in keys:
        if possible(b.given(value.shape), empty):
            empty = both(empty, 1 - both(within(key, 0, op.size), substitute(op.live, {KEY: key})))
    # The user's own `mask.any(axis)` says exactly whether the row is empty.
    ours = _signature(value)
    for other in values:
        if (
            isinstance(other.op, Reduce)
            and other.op.monoid is Monoid.OR
            and (theirs := _signature(other)).mask is ours.mask
        ):
            renamed = substitute(own_cell(other), dict(zip(theirs.coords, ours.coords, strict=True)))
            if all(x in theirs.coords or x == 0 for x in other.coords):
                empty = both(empty, 1 - renamed)
    return empty


class _Signature(NamedTuple):
    mask: Size  # with the coordinates that it uses renamed in order
    coords: list[Size]


def _signature(value: Value) -> _Signature:
    live = _reduction(value).live
    used = [x for x in value.coords if mentions(live, x)]
    return _Signature(substitute(live, {x: unbounded(f"s{k}", 0) for k, x in enumerate(used)}), used)


def _surely_empty_row(b: Maker, value: Value) -> int | None:
    op = _reduction(value)
    if len(value.axes) != 1:
        return None
    length = b.domain.nearest(int(min(b.scope.longest, 2**16 + b.domain.shortest)), -1)
    rows = at_length(value.shape[value.axes[0]], length)
    for row in dict.fromkeys([*range(min(rows, 16)), *range(max(rows - 16, 0), rows)]):
        here = {value.coords[value.axes[0]]: row, T: length}
        if not possible(substitute(both(op.live, within(KEY, 0, op.size)), here)):
            return row if row < 16 else row - rows
    return None


def _reaches(b: Maker, values: Sequence[Value], outputs: Sequence[Value], empty: dict[Value, Size]) -> bool:
    """Whether an empty row can reach an output.

    Each value gets conditions on its coordinates, outside of which it equals offline. A row maximum starts one where
    the row is empty. An element is spoiled only if it needs a spoiled one, so conditions travel along `needs`, with
    their free variables read as "for some". They may only ever be too wide, and two things narrow them. An element
    that is an exact constant, by a condition that nothing spoiled enters, is right whatever it was computed from: that
    is how a mask applied after the layer cleans it. And an empty row, by definition, sees no key (`_unseen`).
    """
    spoiled: dict[Value, list[Size]] = {}
    for value in values:
        found = [both(empty[value], own_cell(value, (0, 1)))] if value in empty else []
        if any(need.value in spoiled for need in value.op.needs):
            taken = [c for need in value.op.needs for c in spoiled.get(need.value, ())]
            for need in value.needs_at(value.coords, *taken):
                # Weights that are only assumed to be zero are not, in an empty row.
                trusted = all(case.exact for case in need.value.facts.cases) and not _uses(b, need.when, spoiled)
                when = need.when if trusted else 1
                found += [both(when, at(c, need.value.shape, need.where)) for c in spoiled.get(need.value, ())]
        if found:
            constant = either(*(c.when for c in value.facts.cases if c.exact and not _uses(b, c.when, spoiled)))
            found = [
                c
                for c in dict.fromkeys(_narrowed(c, 1 - constant, *_unseen(b, c, value, empty)) for c in found)
                if possible(b.given(value.shape), c)
            ]
            found = [c for k, c in enumerate(found) if not any(_implies(c, d) for d in found[:k])]
        if found:
            vague = (
                isinstance(value.op, Recurrence)
                or len(found) > _MOST_ALTERNATIVES
                or any(len(leaves(c)) > 24 for c in found)
            )
            spoiled[value] = [1] if vague else found
    return any(output in spoiled for output in outputs)


def _unseen(b: Maker, spoiled: Size, value: Value, empty: dict[Value, Size]) -> Iterator[Size]:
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


def _uses(b: Maker, e: Size, spoiled: dict[Value, list[Size]]) -> bool:
    return any(b.values[atom.name] in spoiled for atom in cells(e))
