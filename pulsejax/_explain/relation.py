"""Dependence at one length, frame by frame, as boolean matrices."""

import functools
import math

import numpy as np

from pulsejax._explain.attention import Attention
from pulsejax._explain.links import NOW, Links, length_of
from pulsejax._index.coords import T, at_length
from pulsejax._index.expr import (
    Atom,
    Size,
    both,
    cells,
    evaluate,
    leaves,
    lt,
    of_atom,
    rewrite,
    substitute,
    var,
    within,
)
from pulsejax._index.solve import greatest, least, possible
from pulsejax._ir.ops import KEY, Recurrence
from pulsejax._ir.values import Value, ancestors

_POINTS_AT_ONCE = 2**22


def frames_at(value: Value, length: int) -> int:
    return max(at_length(length_of(value), length), 0)


def dependence(links: Links, output: Value, source: Value, length: int) -> np.ndarray:
    """`[output frames, source frames]`: which may depend on which, when T is `length`."""
    count = frames_at(output, length)
    # Each stored value has a row per frame, with a bit for each output frame that needs it.
    needed = {output: np.packbits(np.eye(count, dtype=bool), axis=1)}
    blank = lambda value: np.zeros((frames_at(value, length), -(-count // 8)), np.uint8)
    for value in reversed(ancestors([output])):
        if value is source or (bits := needed.pop(value, None)) is None:
            continue
        if isinstance(value.op, Recurrence):
            bits = np.bitwise_or.accumulate(bits[::-1])[::-1]
        for link in links[value]:
            target = needed.setdefault(link.source, blank(link.source))
            rows, columns = _pairs(link.where, link.when, len(bits), len(target), length)
            reached, starts = np.unique(columns, return_index=True)
            target[reached] |= np.bitwise_or.reduceat(bits[rows], starts)
    return np.unpackbits(needed.get(source, blank(source)), axis=1, count=count).T.astype(bool)


def mask(attention: Attention, length: int) -> np.ndarray:
    """`[queries, keys]`: which keys a query may see, in any head and whatever the data."""
    value, op = attention.value, attention.op
    seen = np.zeros((frames_at(value, length), max(at_length(op.size, length), 0)), bool)
    seen[_pairs(KEY, substitute(op.live, {value.coords[value.axes[0]]: NOW}), *seen.shape, length)] = True
    return seen


@functools.lru_cache(maxsize=64)
def _pairs(where: Size, when: Size, rows: int, columns: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each NOW, and each `where` that it has for some value of the other variables at which `when` holds.

    The pairs are in order of `where`.
    """
    where = substitute(where, {T: length})
    when = _without_data(both(substitute(when, {T: length}), lt(NOW, rows), within(where, 0, columns)))
    if not possible(when):
        return np.zeros(0, int), np.zeros(0, int)
    free = sorted((leaves(where) | leaves(when)) - {NOW.atom}, key=lambda atom: atom.rank)
    limits = [(least(of_atom(atom), when), greatest(of_atom(atom), when) + 1) for atom in free]
    if (points := math.prod(stop - start for start, stop in limits)) > _POINTS_AT_ONCE:  # an index made from data
        found = [_between_bounds(where, when, row) * rows + row for row in range(rows)]
    else:
        ranges, found = [np.arange(int(start), int(stop)) for start, stop in limits], []
        for block in np.array_split(np.arange(rows), math.ceil(rows * points / _POINTS_AT_ONCE)):
            grids = np.meshgrid(block, *ranges, indexing="ij", sparse=True)
            known = dict(zip([NOW.atom, *free], grids, strict=True))
            flat, holds = np.broadcast_arrays(evaluate(where, known) * rows + grids[0], evaluate(when, known))
            found.append(flat[holds != 0])
    return np.divmod(np.unique(np.concatenate(found)), rows)[::-1]


def _between_bounds(where: Size, when: Size, row: int) -> np.ndarray:
    where, when = (substitute(e, {NOW: row}) for e in (where, when))
    return np.arange(int(least(where, when)), int(greatest(where, when)) + 1) if possible(when) else np.arange(0)


def _without_data(when: Size) -> Size:
    """The condition with a free flag for each test of data, which may come out either way."""

    def flag(atom: Atom) -> Size | None:
        is_test = (atom.kind == "ge" and cells(atom.args[0])) or (atom.kind == "cell" and (atom.lo, atom.hi) == (0, 1))
        return var(f"test{atom.rank}", 0, 1) if is_test else None

    return rewrite(when, flag)
