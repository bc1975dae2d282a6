"""Slices, padding, and reads and writes by index.

A layer emits the same primitives at every length, even where one has nothing to do: traces at different lengths
have to line up.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

Pads = Sequence[tuple[int, int]]


def cut(x: Array, axis: int, start: int | None, stop: int | None, step: int = 1) -> Array:
    """Python's `x[start:stop:step]` along one axis."""
    axis %= x.ndim
    taken = range(x.shape[axis])[start:stop:step]
    if not taken:
        return lax.slice_in_dim(x, 0, 0, abs(step), axis)
    if step < 0:
        return lax.rev(lax.slice_in_dim(x, taken[-1], taken[0] + 1, -step, axis), [axis])
    return lax.slice_in_dim(x, taken.start, taken.stop, step, axis)


def along(axis: int, x: Array, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis of `x`."""
    return (*[slice(None)] * (axis % x.ndim), index)


def on_axis(vector: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return lax.expand_dims(vector, [k for k in range(rank) if k != axis % rank])


def pad(x: Array, pads: Pads, mode: str = "constant", value: Any = 0) -> Array:
    """`pads` belong to the last axes, and crop where they are negative. Other modes: edge, reflect and wrap."""
    pads = [*[(0, 0)] * (x.ndim - len(pads)), *pads]
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value, x.dtype).reshape(()), [(before, after, 0) for before, after in pads])
    for axis, (before, after) in enumerate(pads):
        if before > 0 or after > 0:
            x = _extend(x, axis, max(before, 0), max(after, 0), mode)
        if before < 0 or after < 0:
            x = cut(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x


def _extend(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    size = x.shape[axis]
    if mode == "edge":
        others = [k for k in range(x.ndim) if k != axis]
        head, tail = (
            lax.broadcast_in_dim(
                lax.index_in_dim(x, k, axis, False), (*x.shape[:axis], n, *x.shape[axis + 1 :]), others
            )
            for k, n in ((0, before), (size - 1, after))
        )
    elif mode == "reflect" and max(before, after) < size:
        head = lax.rev(lax.slice_in_dim(x, 1, before + 1, axis=axis), [axis])
        tail = lax.rev(lax.slice_in_dim(x, size - 1 - after, size - 1, axis=axis), [axis])
    else:
        return jnp.pad(x, [(before, after) if k == axis else (0, 0) for k in range(x.ndim)], mode)
    return lax.concatenate([head, x, tail], axis)


def triangle(x: Array, diagonal: Any, upper: bool) -> Array:
    above = jnp.arange(x.shape[-1]) - jnp.arange(x.shape[-2])[:, None]
    return jnp.where(above >= diagonal if upper else above <= diagonal, x, jnp.zeros((), x.dtype))


def take_elements(x: Array, axis: int, index: Array) -> Array:
    """One element for each of `index`, which may be smaller than `x` on the other axes."""
    sizes = [n if k == axis % x.ndim else index.shape[k] for k, n in enumerate(x.shape)]
    return jnp.take_along_axis(lax.slice(x, [0] * x.ndim, sizes), index, axis)


def put_elements(x: Array, axis: int, index: Array, updates: Any, combine: str = "set") -> Array:
    """The reverse of `take_elements`. `combine` names a method of `x.at[...]`."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[axis] = index
    if jnp.ndim(updates):
        updates = lax.slice(updates, [0] * index.ndim, index.shape)
    return getattr(x.at[tuple(places)], combine)(jnp.asarray(updates, x.dtype))


def top(x: Array, count: int, axis: int, largest: bool) -> tuple[Array, Array]:
    """The `count` first values in sorted order, and their indices. Equal values keep their order."""
    index = cut(jnp.argsort(x, axis, descending=bool(largest), stable=True), axis, 0, count)
    return jnp.take_along_axis(x, index, axis), index


def depth_to_space(x: Array, factor: int, channels_first: bool) -> Array:
    """Spread channels over blocks of an image. With `channels_first`, one block's channels lie together."""
    *batch, _, height, width = x.shape
    if channels_first:
        x = jnp.moveaxis(x.reshape(*batch, -1, factor, factor, height, width), (-4, -3), (-3, -1))
    else:
        x = jnp.moveaxis(x.reshape(*batch, factor, factor, -1, height, width), (-5, -4), (-3, -1))
    return x.reshape(*batch, -1, height * factor, width * factor)
