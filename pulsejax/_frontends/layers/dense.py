"""Products along the last axis: linear layers, distances and attention."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pulsejax._frontends.layers.norms import vector_norm, working_dtype


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`weight` is [outputs, inputs]."""
    y = lax.dot_general(x, weight, (([x.ndim - 1], [weight.ndim - 1]), ([], [])))
    return y if bias is None else y + bias


def add_product(base: Array | None, x: Array, y: Array, alpha: float, beta: float) -> Array:
    """`alpha * x @ y + beta * base`"""
    product = x @ y if alpha == 1 else alpha * (x @ y)
    if base is None or beta == 0:
        return product
    return product + (base if beta == 1 else beta * base)


def distances(x: Array, y: Array, order: float, by_product: bool) -> Array:
    """Between the rows of `x` and those of `y`. The product form is Euclidean, faster, and coarser near zero."""
    if not by_product:
        return vector_norm(x[..., :, None, :] - y[..., None, :, :], order, (-1,), keepdims=False)
    squares = jnp.square(x).sum(-1)[..., :, None] + jnp.square(y).sum(-1)[..., None, :]
    return jnp.sqrt(jnp.maximum(squares - 2 * jnp.einsum("...id,...jd->...ij", x, y), 0))


def attention(
    query: Array, key: Array, value: Array, mask: Array | None, causal: bool, scale: float | None, cap: float = 0
) -> Array:
    """Over [..., heads, frames, width], with keys that heads may share. A query that sees no key gives zeros.

    A boolean `mask` marks the keys that are seen, and any other is added to the scores.
    """
    if query.ndim > 2 and key.ndim > 2 and key.shape[-3] < query.shape[-3]:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=working_dtype(query.dtype))
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    if cap:
        scores = cap * jnp.tanh(scores / cap)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = jnp.where(jnp.arange(scores.shape[-2])[:, None] >= jnp.arange(scores.shape[-1]), scores, -jnp.inf)
    mixed = jnp.einsum("...qk,...kd->...qd", jax.nn.softmax(scores), value.astype(scores.dtype)).astype(value.dtype)
    return mixed if mask is None else jnp.where(scores.max(-1, keepdims=True) == -jnp.inf, 0, mixed)
