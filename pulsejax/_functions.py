"""Array functions that work offline and that pulsejax can stream."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pulsejax import _compat


def diag_gather(x: jax.Array, offset: int | jax.Array, out_len: int) -> jax.Array:
    """Shift each row one place further than the last: `out[..., i, k] = x[..., i, offset + k - i]`, zero out of range.

    With `offset = T - 1` and `out_len = T`, this turns `[T, 2T - 1]` scores by relative position into `[T, T]` scores
    by key, as the pad-reshape-slice skew trick does.

    >>> diag_gather(jnp.arange(1, 7).reshape(2, 3), 1, 3).tolist()
    [[2, 3, 0], [4, 5, 6]]
    """
    x = jnp.asarray(x)
    if x.ndim < 2:
        raise ValueError(f"diag_gather needs rows and columns, but got shape {x.shape}")
    rows, columns = x.shape[-2:]
    i = jnp.arange(rows)[:, None]
    index = offset + jnp.arange(out_len)[None, :] - i
    real = jnp.broadcast_to((index >= 0) & (index < columns), (*x.shape[:-1], out_len))
    return jnp.where(real, x[..., i, jnp.clip(index, 0, columns - 1)], jnp.zeros((), x.dtype))


class Hits(NamedTuple):
    """The first `count` rows of `indices` are coordinates. The rest are -1."""

    indices: jax.Array
    count: jax.Array  # type: ignore[assignment]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class NonzeroOutput:
    """What `nonzero` gives while pulsejax traces: it can be returned, and nothing else."""

    mask: Any


def nonzero(mask: jax.Array) -> Any:
    """The coordinates of the nonzero elements of `mask`, one per row, for a function to return. Time is axis 0.

    Under `jax.jit` and from `model.step`, where sizes are fixed, the result is `Hits(indices, count)`.

    >>> nonzero(jnp.array([0, 3, 0, 1])).tolist()
    [[1], [3]]
    """
    mask = jnp.asarray(mask).astype(bool)
    if _compat.is_substituting():
        return NonzeroOutput(mask)
    return hits(mask) if isinstance(mask, jax.core.Tracer) else jnp.argwhere(mask)


def hits(mask: jax.Array) -> Hits:
    return Hits(jnp.argwhere(mask, size=mask.size, fill_value=-1), jnp.count_nonzero(mask))
