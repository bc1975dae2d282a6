"""Normalisation. Half-precision inputs are normalised, and returned, in float32."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pulsejax._frontends.layers.indexing import on_axis


def working_dtype(dtype: Any) -> Any:
    return jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


def affine(x: Array, scale: Array | None, shift: Array | None) -> Array:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def per_channel(x: Array, scale: Array | None, shift: Array | None) -> Array:
    return affine(x, *(None if v is None else on_axis(v, 1, x.ndim) for v in (scale, shift)))


def standardise(x: Array, axes: Iterable[int], epsilon: float) -> tuple[Array, Array, Array]:
    """`x` with mean 0 and variance 1, the mean that it had, and the factor that was applied."""
    x, axes = x.astype(working_dtype(x.dtype)), tuple(axes)
    mean = x.mean(axes, keepdims=True)
    factor = lax.rsqrt(x.var(axes, keepdims=True) + epsilon)
    return (x - mean) * factor, mean, factor


def rms_norm(x: Array, axes: Iterable[int], scale: Array | None, epsilon: float) -> Array:
    x = x.astype(working_dtype(x.dtype))
    return affine(x * lax.rsqrt(jnp.square(x).mean(tuple(axes), keepdims=True) + epsilon), scale, None)


def group_norm(x: Array, groups: int, scale: Array | None, shift: Array | None, epsilon: float) -> Array:
    grouped = x.reshape(x.shape[0], groups, -1, *x.shape[2:])
    return per_channel(standardise(grouped, range(2, grouped.ndim), epsilon)[0].reshape(x.shape), scale, shift)


def batch_norm(
    x: Array, scale: Array | None, shift: Array | None, mean: Array, variance: Array, epsilon: float
) -> Array:
    factor = affine(lax.rsqrt(variance.astype(working_dtype(variance.dtype)) + epsilon), scale, None)
    return per_channel(per_channel(x.astype(working_dtype(x.dtype)), None, -mean), factor, shift)


def vector_norm(x: Array, order: Any, axes: tuple[int, ...] | None, keepdims: bool) -> Array:
    return jnp.linalg.vector_norm(x.astype(working_dtype(x.dtype)), ord=order, axis=axes, keepdims=keepdims)
