"""Small array functions. They use NumPy on what is known while tracing, so that it costs a step nothing."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array: TypeAlias = jax.Array | np.ndarray


def where(flags: Array, a: Any, b: Any) -> Any:
    """`a` where `flags` is not zero. Unlike `jnp.where` it traces in one step and promotes nothing."""
    if isinstance(flags, np.ndarray) and flags.all():
        return a
    dtype = getattr(a, "dtype", None) or b.dtype
    shape = np.broadcast_shapes(flags.shape, np.shape(a), np.shape(b))
    a, b = (spread(x, shape) if hasattr(x, "shape") else lax.full(shape, x, dtype) for x in (a, b))
    return lax.select(spread(flags != 0, shape), a, b)


def spread(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def along(flags: Array, axis: int, x: Array) -> Array:
    """One flag for each position on `axis`, shaped to broadcast against `x`."""
    return flags.reshape([-1 if a == axis else 1 for a in range(x.ndim)])


def take(x: Array, axis: int, index: Array) -> Array:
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


def _strided(x: Array, axis: int, start: int, dims: list[tuple[int, int]]) -> Array:
    count, stride = dims[0] if dims else (1, 1)
    if len(dims) <= 1:
        return lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, axis)
    rows = window(x, axis, start, count * stride).reshape(*x.shape[:axis], count, stride, *x.shape[axis + 1 :])
    return _strided(rows, axis + 1, 0, dims[1:])


def window(x: Array, axis: int, start: int, size: int) -> Array:
    """`x[start : start + size]` along an axis, with zeros off its ends."""
    lo = min(max(start, 0), x.shape[axis])
    hi = max(min(start + size, x.shape[axis]), lo)
    before = min(max(-start, 0), size)
    x = x if hi - lo == x.shape[axis] else lax.slice_in_dim(x, lo, hi, axis=axis)
    if hi - lo == size:
        return x
    padding = [(before, size - before - (hi - lo), 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype), padding)


def greatest_product(factors: Sequence[Array]) -> Array:
    """A bound on the product of any of them, since offline may multiply in another order."""
    return lax.stop_gradient(functools.reduce(jnp.multiply, (jnp.maximum(jnp.abs(x), 1) for x in factors)))
