"""An array function that works offline and that pulsejax can stream."""

import jax
import jax.numpy as jnp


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
