"""Stand-ins, during tracing, for library functions whose program changes shape with the length."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax


def _associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """The same prefixes, one after another rather than by a tree whose depth depends on the length."""
    leaves, tree = jax.tree.flatten(elems)
    axis %= jnp.ndim(leaves[0])
    leaves = [jnp.moveaxis(jnp.asarray(x), axis, 0) for x in leaves]

    def step(carry: tuple[jax.Array, list[jax.Array]], items: list[jax.Array]) -> tuple[Any, list[jax.Array]]:
        started, totals = carry
        # The first item has nothing before it. Combining it with itself keeps the unused branch finite.
        before = [jnp.where(started, total, item) for total, item in zip(totals, items, strict=True)]
        pair = (jax.tree.unflatten(tree, [jnp.expand_dims(x, axis) for x in side]) for side in (before, items))
        combined = [jnp.squeeze(x, axis) for x in jax.tree.leaves(fn(*pair))]
        totals = [jnp.where(started, new, item) for new, item in zip(combined, items, strict=True)]
        return (jnp.array(True), totals), totals

    start = jnp.array(False), [jnp.zeros(x.shape[1:], x.dtype) for x in leaves]
    _, totals = lax.scan(step, start, leaves, reverse=reverse)
    return jax.tree.unflatten(tree, [jnp.moveaxis(x, 0, axis) for x in totals])


def _rotary_embedding(self: eqx.nn.RotaryPositionalEmbedding, x: jax.Array, *, key: Any = None) -> jax.Array:
    """Equinox computes its angles at trace time into a table as long as the input. These stay in the graph."""
    halves = self.precompute_freqs_cis(self.embedding_size, x.shape[0], self.theta, self.dtype)
    cos, sin = (jnp.concatenate([half, half], axis=1) for half in halves)
    return (x * cos + self.rotate_half(x) * sin).astype(x.dtype)


SUBSTITUTES: list[tuple[Any, str, Callable[..., Any]]] = [
    (lax, "associative_scan", _associative_scan),
    (eqx.nn.RotaryPositionalEmbedding, "__call__", _rotary_embedding),
]
