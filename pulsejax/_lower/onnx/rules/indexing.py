"""Reads and writes at places that the data decides. Every index is clamped before it is used."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from pulsejax._lower.flat.expressions import BOOL, Expr, is_float, where
from pulsejax._lower.flat.graphs import ArrayType, rule, shape_of
from pulsejax._lower.flat.indexing import COMBINE, SCATTERS, Indexing, are_within, clamped, indexing
from pulsejax._lower.onnx.builder import Builder, Tensor
from pulsejax._lower.onnx.elements import applied, converted, mapped
from pulsejax._lower.onnx.rules.windows import widened
from pulsejax._lower.onnx.translate import REAL
from pulsejax._trace.graph import Eqn

Starts = dict[int, Tensor]  # by the operand's axis. They broadcast against the windows.


def _places(b: Builder, x: Tensor, at: Indexing, starts: Starts, axes: Sequence[int]) -> Tensor:
    """For each element of the windows, its flat index over these `axes` of `x`."""
    strides = {axis: math.prod(x.shape[a] for a in axes[k + 1 :]) for k, axis in enumerate(axes)}
    grid, offsets = np.indices(at.shape, np.int32, sparse=True), np.zeros([1] * len(at.shape), np.int32)
    for place, axis in at.sources.items():
        offsets = offsets + strides[axis] * grid[place] if axis in strides else offsets
    moving = [axis for axis in starts if axis in strides and x.shape[axis] > at.sizes[axis]]

    def total(offset: Expr, *indices: Expr) -> Expr:
        for axis, index in zip(moving, indices, strict=True):
            start = clamped(x.shape[axis] - at.sizes[axis], index)
            offset += start if strides[axis] == 1 else start * strides[axis]
        return offset

    return mapped(b, total, b.constant(offsets), *(starts[axis] for axis in moving))


def _read(b: Builder, x: Tensor, at: Indexing, starts: Starts) -> Tensor:
    """The axes that are taken whole ride along, so that a row is one index."""
    whole = {axis: place for place, axis in at.sources.items() if place not in at.batch_axes}
    whole = {axis: place for axis, place in whole.items() if at.sizes[axis] == x.shape[axis]}
    moved = [axis for axis in range(len(x.shape)) if axis not in whole]
    before = [axis for axis in sorted(whole) if not moved or axis < moved[0]]
    after = [axis for axis in sorted(whole) if axis not in before]
    index, others = _places(b, x, at, starts, moved), [a for a in range(len(at.shape)) if a not in whole.values()]
    index = b.reshape(index, [index.shape[place] for place in others])
    sizes = [x.shape[axis] for axis in (*before, *after)]
    sizes.insert(len(before), math.prod(x.shape[axis] for axis in moved))
    taken = b.take(b.reshape(b.transpose(x, [*before, *moved, *after]), sizes), index, len(before))
    return b.broadcast(taken, at.shape, [*(whole[axis] for axis in before), *others, *(whole[axis] for axis in after)])


def _written(b: Builder, x: Tensor, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`x` is flat."""
    pair = [b.reshape(b.broadcast(y, updates.shape), [updates.size]) for y in (places, updates)]
    return b.op("ScatterElements", [x, *pair], x.shape, reduction=reduction)


def _box(sizes: Sequence[int]) -> Indexing:
    axes = range(len(sizes))
    return Indexing(tuple(sizes), [], dict(zip(axes, axes, strict=True)), list(sizes), axes)


@rule(REAL, "dynamic_slice")
def _dynamic_slice(b: Builder, eqn: Eqn, x: Tensor, *starts: Tensor) -> Tensor:
    return _read(b, x, _box(shape_of(eqn.outputs[0])), dict(enumerate(starts)))


@rule(REAL, "dynamic_update_slice")
def _dynamic_update_slice(b: Builder, eqn: Eqn, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    if update.shape == x.shape or not update.size:
        return update if update.size else x
    places = _places(b, x, _box(update.shape), dict(enumerate(starts)), range(len(x.shape)))
    return b.reshape(_written(b, b.reshape(x, [x.size]), places, update, "none"), x.shape)


def _starts(b: Builder, at: Indexing, indices: Tensor) -> Starts:
    shape, last = [n if axis in at.batch_axes else 1 for axis, n in enumerate(at.shape)], len(indices.shape) - 1
    return {axis: b.reshape(b.at(indices, last, k), shape) for k, axis in enumerate(at.indexed)}


def _inside_or(b: Builder, x: Tensor, at: Indexing, starts: Starts, y: Tensor, fill: float) -> Tensor:
    is_inside = functools.partial(are_within, [x.shape[axis] - at.sizes[axis] for axis in starts])
    if not starts:
        return y
    otherwise = b.full(ArrayType((), y.dtype), fill)
    return mapped(b, lambda y, fill, *indices: where(is_inside(*indices), y, fill), y, otherwise, *starts.values())


@rule(REAL, "gather")
def _gather(b: Builder, eqn: Eqn, x: Tensor, indices: Tensor) -> Tensor:
    y = _read(b, x, at := indexing(eqn), starts := _starts(b, at, indices))
    is_filled = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return _inside_or(b, x, at, starts, y, eqn.params["fill_value"]) if is_filled else y


@rule(REAL, SCATTERS)
def _scatter(b: Builder, eqn: Eqn, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    at, op = indexing(eqn), COMBINE.get(eqn.name, "none")
    if not updates.size:
        return x
    places = _places(b, x, at, starts := _starts(b, at, indices), range(len(x.shape)))
    if eqn.params["mode"] != lax.GatherScatterMode.CLIP:  # what is dropped goes to a spare element
        places = _inside_or(b, x, at, starts, places, x.size)
    if op == "sub":
        op, updates = "add", applied(b, "neg", updates)
    flat = widened(b, b.reshape(x, [x.size]))
    flat = b.concatenate([flat, b.full(ArrayType((1,), flat.dtype), 0)], 0)
    flat = _written(b, flat, places, widened(b, updates), "max" if (x.dtype, op) == (BOOL, "add") else op)
    if op in ("max", "min") and is_float(x.dtype):  # a runtime may pass over NaN
        flat = _written(b, flat, places, mapped(b, lambda y: where(y.eq(y), 0, y), widened(b, updates)), "add")
    return converted(b, b.reshape(b.slice(flat, {0: range(x.size)}), x.shape), x.dtype)
