"""Elementwise functions that JAX lacks, or defines in another way."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def truncated_quotient(x: Array, y: Array) -> Array:
    return lax.div(*jnp.broadcast_arrays(x, y)) if jnp.issubdtype(x.dtype, jnp.integer) else jnp.trunc(x / y)


def power(x: Array, exponent: Any) -> Array:
    """Small whole exponents become products, which the planner can see through."""
    if isinstance(exponent, (int, float)) and abs(exponent) <= 8 and exponent == int(exponent):
        return lax.integer_pow(x, int(exponent))
    return jnp.power(x, exponent)


def clip(x: Array, low: Any = None, high: Any = None) -> Array:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


def leaky_relu(x: Array, slope: Any) -> Array:
    return jnp.where(x < 0, x * slope, x)


def elu(x: Array, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Array:
    y = jnp.where(x > 0, x, alpha * jnp.expm1(jnp.minimum(x, 0) * input_scale))
    return y if scale == 1 else y * scale


def gelu(x: Array, *, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate={"none": False, "tanh": True}[approximate])


def convert(x: Array, dtype: Any) -> Array:
    if dtype == bool:
        return x != 0 if x.dtype != bool else x
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)
