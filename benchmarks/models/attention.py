"""One layer of causal attention over the full [T, T] matrix, with a sliding window or without."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.layers import Weights, dense, draw

HEADS = 4


def weights(width: int) -> Weights:
    rng = np.random.default_rng(0)
    return {name: draw(rng, width, width) for name in ("query", "key", "value")}


def offline(weights: Weights, x: jax.Array, window: int | None, chunk: int = 1) -> jax.Array:
    """A query sees its own `chunk` of frames and earlier ones, `window` frames in all."""
    q, k, v = (dense(weights[name], x).reshape(len(x), HEADS, -1) for name in ("query", "key", "value"))
    chunks = jnp.arange(len(x)) // chunk
    back = chunks[:, None] - chunks
    visible = back >= 0 if window is None else (back >= 0) & (back < window // chunk)
    scores = jnp.where(visible, jnp.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1]), -jnp.inf)
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(x.shape)
