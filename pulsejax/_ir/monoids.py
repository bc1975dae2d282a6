"""The ways in which frames are combined over time."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


class Monoid(enum.Enum):
    """Each has the name of JAX's reduction as its value."""

    SUM = "reduce_sum"
    PRODUCT = "reduce_prod"
    MAX = "reduce_max"
    MIN = "reduce_min"
    OR = "reduce_or"
    XOR = "reduce_xor"
    AND = "reduce_and"
    LOGSUMEXP = "logsumexp"

    def identity(self, dtype: DTypeLike) -> Any:
        if self in (Monoid.MAX, Monoid.LOGSUMEXP):
            return extremes(dtype)[0]
        if self is Monoid.MIN:
            return extremes(dtype)[1]
        if self is Monoid.AND:
            return np.invert(np.zeros((), dtype)).item()
        return 1 if self is Monoid.PRODUCT else 0


REDUCTIONS = {monoid.value: monoid for monoid in Monoid if monoid is not Monoid.LOGSUMEXP}


def extremes(dtype: DTypeLike) -> tuple[Any, Any]:
    """The lowest and the highest number. Some 8-bit floats have no infinity."""
    if dtype == bool:
        return False, True
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    if np.isinf(np.array(np.inf, np.float32).astype(dtype).astype(complex)):
        return -np.inf, np.inf
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def is_integral(dtype: DTypeLike | None) -> bool:
    return dtype is not None and (jnp.issubdtype(dtype, jnp.integer) or dtype == bool)


def is_float(dtype: DTypeLike | None) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def is_inexact(dtype: DTypeLike | None) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def widened(dtype: DTypeLike) -> np.dtype:
    """The dtype in which floats of `dtype` are accumulated."""
    return np.dtype(np.float32 if is_float(dtype) and np.dtype(dtype).itemsize < 4 else dtype)
