"""Small functions that change nothing, except under vmap."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.custom_batching.custom_vmap
def highest_in_batch(level: jax.Array) -> jax.Array:
    """A batch of streams takes the branch that its neediest does. With a level for each, every branch would run."""
    return level


@highest_in_batch.def_vmap
def _(size: int, is_batched: list[bool], level: jax.Array) -> tuple[jax.Array, bool]:
    return highest_in_batch(level.max(0, initial=0)), False


def in_any_stream(flags: Any) -> jax.Array:
    return highest_in_batch(jnp.asarray(flags, np.int32)) != 0


def batch_first(x: Any) -> jax.Array:
    """JAX takes a function and its custom derivative to put the batch on the same axis, and does not check."""
    return lax.squeeze(lax.expand_dims(x, [0]), [0])
