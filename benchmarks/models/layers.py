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
    return conv(layer, x, dilation, padding=(len(layer["w"]) - 1) * dilation)


def conv(layer: Weights, x: jax.Array, dilation: int = 1, padding: int = 0) -> jax.Array:
    """The kernel is [taps, inputs per group, outputs]. The `padding` goes before the first frame."""
    y = lax.conv_general_dilated(
        x[None],
        layer["w"],
        window_strides=[1],
        padding=[(padding, 0)],
        rhs_dilation=[dilation],
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=x.shape[-1] // layer["w"].shape[1],
    )
    return y[0] + layer["b"]


def layer_norm(layer: Weights, x: jax.Array) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * layer["w"] + layer["b"]
