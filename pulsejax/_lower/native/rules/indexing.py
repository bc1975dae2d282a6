"""Reads and writes at places that the data decides. Every index is clamped before it enters an address."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import numpy as np
from jax import lax

from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.expressions import INT32, Expr, apply, load, where
from pulsejax._lower.native.translate import REAL, Unsupported, rule, shape_of
from pulsejax._lower.native.views import Axis, View, constant
from pulsejax._trace.graph import Eqn, Graph

_COMBINE = {
    "scatter-add": "add",
    "scatter-sub": "sub",
    "scatter-mul": "mul",
    "scatter-max": "max",
    "scatter-min": "min",
}


def _clamped(b: Builder, index: View, most: int) -> View:
    most = min(most, np.iinfo(index.dtype).max)
    if index.is_known:
        return constant(np.clip(index.array(), 0, most), INT32)
    return b.map(lambda i: apply("clamp", 0, i, most).to(INT32), index)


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


@dataclasses.dataclass
class _Indexed:
    """What gather and scatter have in common. `shape` is the result's, or the updates'."""

    indices: View
    shape: Sequence[int]
    window_axes: Sequence[int]  # of `shape`
    dropped: Sequence[int]  # axes of the operand
    indexed: Sequence[int]
    paired: dict[int, int]  # the operand's batch axis, by the indices'

    @property
    def batch_axes(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.window_axes]

    def _kept(self, x: View) -> dict[int, int]:
        kept = [axis for axis in range(len(x.shape)) if axis not in (*self.dropped, *self.paired.values())]
        return dict(zip(self.window_axes, kept, strict=True))

    def _sizes(self, x: View) -> list[int]:
        sizes = {axis: self.shape[place] for place, axis in self._kept(x).items()}
        return [sizes.get(axis, 1) for axis in range(len(x.shape))]

    def _starts(self) -> dict[int, View]:
        shape = [1 if axis in self.window_axes else n for axis, n in enumerate(self.shape)]
        return {axis: self.indices.at(-1, k).broadcast(shape, self.batch_axes) for k, axis in enumerate(self.indexed)}

    def of(self, b: Builder, x: View) -> View:
        sources = self._kept(x) | {self.batch_axes[own]: axis for own, axis in self.paired.items()}
        axes = [(n, sources.get(place), 1) for place, n in enumerate(self.shape)]
        return _windows(b, x, axes, self._starts(), self._sizes(x))

    def is_inside(self, b: Builder, x: View) -> View:
        starts, sizes = self._starts(), self._sizes(x)
        mosts = [min(x.shape[axis] - sizes[axis], np.iinfo(self.indices.dtype).max) for axis in starts]

        def fits(*indices: Expr) -> Expr:
            return functools.reduce(operator.and_, ((i >= 0) & (i <= n) for i, n in zip(indices, mosts, strict=True)))

        return b.map(fits, *starts.values()) if starts else constant(True)


@rule(REAL, "gather")
def _gather(b: Builder, eqn: Eqn, x: View, indices: View) -> View:
    n = eqn.params["dimension_numbers"]
    paired = dict(zip(n.start_indices_batching_dims, n.operand_batching_dims, strict=True))
    places = _Indexed(
        indices, shape_of(eqn.outputs[0]), n.offset_dims, n.collapsed_slice_dims, n.start_index_map, paired
    )
    if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return places.of(b, x)
    fill = constant(np.array(eqn.params["fill_value"]).astype(x.dtype))
    return b.map(where, places.is_inside(b, x), places.of(b, x), fill)


@rule(REAL, "scatter " + " ".join(_COMBINE))
def _scatter(b: Builder, eqn: Eqn, x: View, indices: View, updates: View) -> View:
    if eqn.name == "scatter" and not _overwrites(eqn.params["update_jaxpr"]):
        raise Unsupported("a scatter that applies a function", eqn)
    if not updates.size:
        return x
    n, result = eqn.params["dimension_numbers"], b.clone(x)
    paired = dict(zip(n.scatter_indices_batching_dims, n.operand_batching_dims, strict=True))
    window_axes, indexed = n.update_window_dims, n.scatter_dims_to_operand_dims
    places = _Indexed(indices, updates.shape, window_axes, n.inserted_window_dims, indexed, paired)
    order = [*places.batch_axes, *(axis for axis in updates.order() if axis in window_axes)]
    target = places.of(b, result).transposed(order)
    old, value = load(target), load(updates.transposed(order))
    if eqn.name in _COMBINE:
        value = apply(_COMBINE[eqn.name], old, value)
    if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        value = where(load(places.is_inside(b, x).broadcast(updates.shape).transposed(order)), value, old)
    b.store(target, value)
    return result


def _overwrites(update: Graph | None) -> bool:
    return update is None or update.outputs == update.inputs[1:]
