"""Any frames of a draw from JAX's default generator, which hashes each element's flat index with the key."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from pulsejax._define.arrays import Array, spread
from pulsejax._ir.nodes import Threefry

_HALF, _LOW_HALF = np.uint32(16), np.uint32(0xFFFF)


def threefry(node: Threefry, shape: tuple[int, ...], keys: Array, positions: Array) -> Array:
    sizes, frame = shape[:-1], shape[node.axis + 1 : -1]
    t = lax.broadcast_in_dim(positions.astype(np.uint32), sizes, (node.axis,))
    offsets = spread(lax.iota(np.uint32, math.prod(frame)).reshape(frame), sizes)
    stride = np.uint32(math.prod(frame))
    low = t * stride + offsets
    high = _high_word(t, stride) + (low < offsets).astype(np.uint32)
    words = (lax.broadcast_in_dim(keys[..., k], sizes, range(keys.ndim - 1)) for k in range(2))
    return jnp.stack(threefry2x32_p.bind(*words, high, low), axis=-1)


def _high_word(a: Array, b: np.uint32) -> Array:
    """Of the 64-bit product, without 64-bit types."""
    a_high, a_low, b_high, b_low = a >> _HALF, a & _LOW_HALF, b >> _HALF, b & _LOW_HALF
    middle = a_high * b_low + (a_low * b_low >> _HALF)
    return a_high * b_high + (middle >> _HALF) + (a_low * b_high + (middle & _LOW_HALF) >> _HALF)
