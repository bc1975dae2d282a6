"""Reads and writes at places that the data decides. Every index is clamped before it enters an address."""

import functools
from collections.abc import Sequence

import numpy as np
from jax import lax

from pulsejax._lower.flat.expressions import INT32, apply, where
from pulsejax._lower.flat.graphs import rule, shape_of
from pulsejax._lower.flat.indexing import COMBINE, SCATTERS, Indexing, are_within, clamped, indexing
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.loads import load
from pulsejax._lower.native.translate import REAL
from pulsejax._lower.native.views import Axis, View, constant
from pulsejax._trace.graph import Eqn


def _clamped(b: Builder, index: View, most: int) -> View:
    most = min(most, np.iinfo(index.dtype).max)
    if index.is_known:
        return constant(np.clip(index.array(), 0, most), INT32)
    return b.map(functools.partial(clamped, most), index)


def _windows(b: Builder, x: View, axes: Sequence[Axis], starts: dict[int, View], sizes: Sequence[int]) -> View:
    """`x` walked along `axes`, from `starts` on the axes that they name. Those have the result's rank, or none."""
    mosts = {axis: x.shape[axis] - sizes[axis] for axis in starts if x.shape[axis] > sizes[axis]}
    if any(x.jumps(axis) for axis in mosts):
        x = b.copy(x)
    result = x.walked(axes)
    for axis, most in mosts.items():
        result = result.shifted(_clamped(b, starts[axis], most), x.strides[axis], most)
    return result


def _box(b: Builder, x: View, starts: Sequence[View], sizes: Sequence[int]) -> View:
    return _windows(b, x, [(n, axis, 1) for axis, n in enumerate(sizes)], dict(enumerate(starts)), sizes)


@rule(REAL, "dynamic_slice")
def _dynamic_slice(b: Builder, eqn: Eqn, x: View, *starts: View) -> View:
    return _box(b, x, starts, shape_of(eqn.outputs[0]))


@rule(REAL, "dynamic_update_slice")
def _dynamic_update_slice(b: Builder, eqn: Eqn, x: View, update: View, *starts: View) -> View:
    if update.shape == x.shape:
        return update
    result = b.clone(x)
    b.write(_box(b, result, starts, update.shape), update)
    return result


def _starts(at: Indexing, indices: View) -> dict[int, View]:
    shape = [n if axis in at.batch_axes else 1 for axis, n in enumerate(at.shape)]
    return {axis: indices.at(-1, k).broadcast(shape, at.batch_axes) for k, axis in enumerate(at.indexed)}


def _indexed(b: Builder, at: Indexing, x: View, indices: View) -> View:
    axes = [(n, at.sources.get(place), 1) for place, n in enumerate(at.shape)]
    return _windows(b, x, axes, _starts(at, indices), at.sizes)


def _is_inside(b: Builder, at: Indexing, x: View, indices: View) -> View:
    starts = _starts(at, indices)
    mosts = [x.shape[axis] - at.sizes[axis] for axis in starts]
    return b.map(functools.partial(are_within, mosts), *starts.values()) if starts else constant(True)


@rule(REAL, "gather")
def _gather(b: Builder, eqn: Eqn, x: View, indices: View) -> View:
    at = indexing(eqn)
    if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return _indexed(b, at, x, indices)
    fill = constant(np.array(eqn.params["fill_value"]).astype(x.dtype))
    return b.map(where, _is_inside(b, at, x, indices), _indexed(b, at, x, indices), fill)


@rule(REAL, SCATTERS)
def _scatter(b: Builder, eqn: Eqn, x: View, indices: View, updates: View) -> View:
    at = indexing(eqn)
    if not updates.size:
        return x
    result, order = b.clone(x), [*at.batch_axes, *(axis for axis in updates.order() if axis not in at.batch_axes)]
    target = _indexed(b, at, result, indices).transposed(order)
    old, value = load(target), load(updates.transposed(order))
    if eqn.name in COMBINE:
        value = apply(COMBINE[eqn.name], old, value)
    if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        value = where(load(_is_inside(b, at, x, indices).broadcast(updates.shape).transposed(order)), value, old)
    b.store(target, value)
    return result
