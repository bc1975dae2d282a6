"""Scatter along time: the inverse of a view. A tile reads the updates that can land in it."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from pulsejax._index.coords import Shape, at, coordinates, flat_index, inside
from pulsejax._index.expr import Size, both, eq, select, within
from pulsejax._plan.frame import Frame
from pulsejax._plan.ops import IndexData, data_needs, data_reads
from pulsejax._plan.values import Grid, Key, Need, Op, Read, Spans, Tile, Value
from pulsejax._plan.view import take

_MOST_OVERLAPS = 64


class Scatter(Op):
    """`target.at[where].<combine>(updates)`, for the updates at which `when` holds. Both are in their coordinates."""

    def __init__(self, combine: str, target: Value, updates: Value, where: Shape, when: Size, data: IndexData) -> None:
        self.combine, self.target, self.updates = combine, target, updates
        self.where, self.when, self.data = where, when, data
        source = coordinates(updates.shape, "r")
        lands = [eq(at(where[axis], updates.shape, source), target.coords[axis]) for axis in target.axes]
        self.lands = both(inside(source, updates.shape), at(when, updates.shape, source), *lands)
        self.needs = [Need(target, target.coords), Need(updates, source, self.lands)]
        self.needs += data_needs(data, source, self.lands)

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        updates, shape = self.updates, value.tile_shape(spans)
        xs, source = frame.positions(value.shape, spans), coordinates(updates.shape, "r")
        given = both(frame.exists(value.shape, spans), frame.resolve(at(self.lands, value.shape, xs)))
        covers = [frame.cover(source[axis], given, updates.shape[axis], value) for axis in updates.axes]
        starts = dict(zip(value.axes, (span.start for span in spans), strict=True))
        inputs: list[Key] = [Read(self.target, spans)]
        sums = self.combine == "add"
        for pieces in itertools.product(*covers):
            ys = frame.positions(updates.shape, pieces)
            local = [at(e, updates.shape, ys) - starts.get(axis, 0) for axis, e in enumerate(self.where)]
            wanted = [at(self.when, updates.shape, ys), 1 if sums else frame.exists(updates.shape, pieces)]
            wanted += [within(local[axis], 0, shape[axis]) for axis in value.axes]
            for axis, cover, piece in zip(updates.axes, covers, pieces, strict=True):
                wanted.append(1 if piece is cover[0] else 1 - within(ys[axis], 0, cover[0].size))
            index = frame.resolve(select(both(*wanted), flat_index(local, shape), int(np.prod(shape))))
            inputs.append(Read(updates, pieces, zeroed=sums))
            inputs.append(Grid(index, updates.tile_shape(pieces), data_reads(self.data, updates.axes, pieces)))

        def compute(target: Any, *pairs: Any) -> Any:
            target = jnp.ravel(target)
            for tile, index in zip(pairs[::2], pairs[1::2], strict=True):
                target = self._apply(target, tile, index)
            return target.reshape(shape)

        return Tile(inputs, compute)

    def _apply(self, target: Any, tile: Any, index: Any) -> Any:
        if isinstance(index, np.ndarray) and self.combine == "add":
            sources = _inverse(np.broadcast_to(index, tile.shape).ravel(), target.size)
            if sources is not None:  # where each update lands is known, so the scatter is a few gathers
                padded = jnp.pad(tile.ravel(), (0, 1))
                return sum((take(padded, 0, row) for row in sources), target)
        index = jnp.broadcast_to(index, tile.shape)
        return getattr(target.at[index.ravel()], self.combine)(tile.ravel(), mode="drop")


def _inverse(index: np.ndarray, size: int) -> np.ndarray | None:
    """Rows that list, for each target, the updates that land on it, then `len(index)` for none."""
    order = np.argsort(index, kind="stable")
    order = order[index[order] < size]
    targets = index[order]
    rank = np.arange(len(order)) - np.searchsorted(targets, targets)
    if rank.max(initial=0) >= _MOST_OVERLAPS:
        return None
    rows = np.full((rank.max(initial=-1) + 1, size), len(index), np.int32)
    rows[rank, targets] = order
    return rows
