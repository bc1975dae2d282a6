"""Data movement along time: one operation, a map from each output position to an input position."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._index.coords import Shape, at, coordinates, flat_index
from pulsejax._index.expr import Size, both, clip, leaves, lt, mentions, select, within
from pulsejax._plan.frame import Frame
from pulsejax._plan.ops import IndexData, data_needs, data_reads
from pulsejax._plan.values import Grid, Need, Op, Read, Spans, Tile, Value


class View(Op):
    """`source[where]`. Off the ends of a time axis it is zero if `zeroed`, and otherwise must not be used."""

    eager = False

    def __init__(self, source: Value, shape: Shape, where: Shape, zeroed: bool = False, data: IndexData = ()) -> None:
        self.source, self.where, self.zeroed, self.data, self.moves = source, where, zeroed, data, not data
        when = both(*(within(where[axis], 0, source.shape[axis]) for axis in source.axes)) if zeroed else 1
        self.needs = [Need(source, where, when), *data_needs(data, coordinates(shape))]
        times = [x for x, n in zip(coordinates(shape), shape, strict=True) if not isinstance(n, int)]
        skews = len(source.axes) > 1 and any(sum(mentions(e, t) for t in times) > 1 for e in where)
        self.label = "diag_gather" if skews else None

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        source, shape = self.source, value.tile_shape(spans)
        xs, exists = frame.positions(value.shape, spans), frame.exists(value.shape, spans)
        local = [frame.resolve(at(e, value.shape, xs)) for e in self.where]
        covers = []
        for axis in source.axes:
            e, size = local[axis], source.shape[axis]
            covers.append(frame.cover(e, both(exists, self.zeroed or frame.resolve(within(e, 0, size))), size, value))
            first, last = covers[-1][0], covers[-1][-1]
            local[axis] = (
                e - first.start if first is last else select(lt(e, first.size), e, e - last.start + first.size)
            )
        sizes = list(source.tile_shape(tuple(cover[0] for cover in covers)))
        for axis, cover in zip(source.axes, covers, strict=True):
            sizes[axis] = sum(span.size for span in cover)
        reads = [Read(source, pieces, self.zeroed) for pieces in itertools.product(*covers)]
        gather = _Gather(local, sizes, shape, self._varying(shape))
        grid = Grid(gather.flat, shape, data_reads(self.data, value.axes, spans))

        def compute(flat: Any, *tiles: Any) -> Any:
            for axis, cover in reversed(list(zip(source.axes, covers, strict=True))):
                tiles = tuple(
                    lax.concatenate(tiles[k : k + len(cover)], axis) for k in range(0, len(tiles), len(cover))
                )
            return gather(tiles[0], flat)

        return Tile([grid, *reads], compute)

    def _varying(self, shape: tuple[int, ...]) -> dict[Size, set[int]]:
        """The output axes along which each variable of a tile's index varies."""
        axes: dict[Size, set[int]] = {u: {axis} for axis, u in enumerate(coordinates(shape, "u"))}
        return axes | {d: {axis for axis, n in enumerate(x.shape) if n != 1} for d, x in self.data}


class _Gather:
    """`tile[local]`: axes that only ride along are left alone, and the rest are indexed as one."""

    def __init__(self, local: list[Size], sizes: list[int], shape: tuple[int, ...], varying: dict[Size, set[int]]):
        us = coordinates(shape, "u")
        uses = [set().union(*(axes for x, axes in varying.items() if mentions(e, x))) for e in local]
        self.shape, self.carried = shape, {}
        for axis, e in enumerate(local):
            if leaves(e) and e in us and sizes[axis] == shape[us.index(e)]:
                if sum(us.index(e) in axes for axes in uses) == 1:
                    self.carried[axis] = us.index(e)
        self.moved = [axis for axis, n in enumerate(sizes) if axis not in self.carried and n != 1]
        self.targets = sorted(set().union(*(uses[axis] for axis in self.moved)))
        self.flat = flat_index([clip(local[a], 0, sizes[a] - 1) for a in self.moved], [sizes[a] for a in self.moved])

    def __call__(self, x: Any, flat: Any) -> Any:
        if x.size == 0 or 0 in self.shape:
            return jnp.zeros(self.shape, x.dtype)
        before = [axis for axis in self.carried if not self.moved or axis < self.moved[0]]
        after = [axis for axis in self.carried if axis not in before]
        order = [*before, *self.moved, *after]
        x = lax.transpose(x, order + [axis for axis in range(x.ndim) if axis not in order])
        x = x.reshape(*x.shape[: len(before)], -1, *(self.shape[self.carried[axis]] for axis in after))
        sizes = [n if axis in self.targets else 1 for axis, n in enumerate(self.shape)]
        flat = (np if isinstance(flat, np.ndarray) else jnp).broadcast_to(flat, sizes)
        x = take(x, len(before), flat.reshape([self.shape[axis] for axis in self.targets]))
        axes = [*(self.carried[axis] for axis in before), *self.targets, *(self.carried[axis] for axis in after)]
        return lax.broadcast_in_dim(lax.transpose(x, np.argsort(axes).tolist()), self.shape, sorted(axes))


def take(x: Any, axis: int, index: Any) -> Any:
    """`jnp.take`, as slices and reshapes where the index is known and regular."""
    if isinstance(index, np.ndarray):
        start = int(index.flat[0])
        strides = [int(np.take(index, 1, k).flat[0]) - start if n > 1 else 0 for k, n in enumerate(index.shape)]
        regular = start + np.tensordot(strides, np.indices(index.shape), 1)
        dims = [(n, s) for n, s in zip(index.shape, strides, strict=True) if n > 1]
        nested = all(s > sum((m - 1) * t for m, t in dims[k + 1 :]) for k, (_, s) in enumerate(dims))
        if nested and (regular == index).all():
            return _strided(x, axis, start, dims).reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return jnp.take(x, index, axis, mode="clip")


def _strided(x: Any, axis: int, start: int, dims: list[tuple[int, int]]) -> Any:
    count, stride = dims[0] if dims else (1, 1)
    if len(dims) <= 1:
        return lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, axis)
    rows = window(x, axis, start, count * stride).reshape(*x.shape[:axis], count, stride, *x.shape[axis + 1 :])
    return _strided(rows, axis + 1, 0, dims[1:])


def window(x: Any, axis: int, start: int, size: int) -> Any:
    """`x[start : start + size]` along an axis, with zeros off its ends."""
    lo = min(max(start, 0), x.shape[axis])
    hi = max(min(start + size, x.shape[axis]), lo)
    before = min(max(-start, 0), size)
    x = x if hi - lo == x.shape[axis] else lax.slice_in_dim(x, lo, hi, axis=axis)
    if hi - lo == size:
        return x
    padding = [(before, size - before - (hi - lo), 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype), padding)


def frame_size(shape: Shape) -> int:
    """The elements that share one time position."""
    return math.prod(n for n in shape if isinstance(n, int))
