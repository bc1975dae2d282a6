"""The best keys of each query, from a tile that leaves out most of the masked ones.

Keys that beat the fill are all in the tile. If there are too few, the rest tie at the fill, and the lowest keys that
are not taken yet follow. Those lie below `count`, so they exist. That is wrong only if one of them is worse than the
fill, which is what `Answer.DOUBT` reports.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define.arrays import Array, where
from pulsejax._ir.nodes import Answer, Rank


def rank(node: Rank, dtype: Any, inputs: Sequence[Array]) -> Array:
    """For each span of keys, in rising order: the scores, which to keep, the keys, and which of those to keep."""
    fill = np.asarray(node.fill, inputs[0].dtype)
    parts = [
        jnp.moveaxis(where(keep, x, fill), node.axis, -1) for x, keep in zip(inputs[::4], inputs[1::4], strict=True)
    ]
    # These come first, so they win every tie at the fill and mark the places that no visible key takes.
    blanks = jnp.full((*parts[0].shape[:-1], node.count), fill)
    scores = jnp.concatenate([blanks, *parts], -1)
    keys = jnp.concatenate([np.zeros(node.count, np.int32), *inputs[2::4]])
    if node.name == "top_k":
        best, places = lax.top_k(scores, node.count)
    else:
        places = getattr(lax, node.name)(scores, scores.ndim - 1, np.int32)[..., None]
        best = jnp.take_along_axis(scores, places, -1)
    is_blank, chosen = places < node.count, jnp.take(keys, places, mode="clip")
    match node.answer:
        case Answer.SCORES:
            result = best
        case Answer.KEYS:
            result = jnp.where(is_blank, _lowest_free(chosen, is_blank), chosen).astype(dtype)
        case Answer.DOUBT:
            unlike_fill = ((keys < node.count) & (scores != fill)).sum(-1, keepdims=True)
            above_fill = ((chosen < node.count) & ~is_blank).sum(-1, keepdims=True)
            result = is_blank & (unlike_fill > above_fill)
    return jnp.moveaxis(result, -1, node.axis) if node.name == "top_k" else result[..., 0]


def _lowest_free(chosen: Array, is_blank: Array) -> Array:
    """For the n-th blank place, the n-th lowest key that is not chosen."""
    low = np.arange(chosen.shape[-1], dtype=np.int32)
    is_free = ((chosen[..., None, :] != low[:, None]) | is_blank[..., None, :]).all(-1)
    free_so_far, blanks_so_far = (jnp.cumsum(x, -1, np.int32) for x in (is_free, is_blank))
    return (free_so_far[..., None, :] < blanks_so_far[..., None]).sum(-1, np.int32)
