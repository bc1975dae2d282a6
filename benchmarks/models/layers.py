"""The layers that the models share, and seeded values for them."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

Weights = dict[str, Any]


def noise(*shape: int, seed: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def draw(rng: np.random.Generator, *shape: int) -> Weights:
    """A kernel of shape [..., inputs, outputs] that keeps unit scale, and a non-zero bias."""
    kernel = rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[:-1]))
    return {"w": kernel, "b": 0.1 * rng.standard_normal(shape[-1], np.float32)}


def dense(layer: Weights, x: jax.Array) -> jax.Array:
    return x @ layer["w"] + layer["b"]


def causal_conv(layer: Weights, x: jax.Array, dilation: int = 1) -> jax.Array:
    """The kernel is [taps, inputs per group, outputs]."""
    taps, inputs, _ = layer["w"].shape
    y = lax.conv_general_dilated(
        x[None],
        layer["w"],
        window_strides=[1],
        padding=[((taps - 1) * dilation, 0)],
        rhs_dilation=[dilation],
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=x.shape[-1] // inputs,
    )
    return y[0] + layer["b"]


def layer_norm(layer: Weights, x: jax.Array) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * layer["w"] + layer["b"]
