"""Running totals that do not drift on long streams."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from pulsejax._define.arrays import Array, along, where
from pulsejax._define.reductions import COMBINE
from pulsejax._ir.monoids import Monoid, is_inexact, widened

Carry: TypeAlias = tuple[Any, ...]


def carry_of(monoid: Monoid, shape: tuple[int, ...], dtype: Any) -> list[jax.ShapeDtypeStruct]:
    """Where many small terms meet one large total, a second array carries what rounding has lost."""
    if monoid in (Monoid.SUM, Monoid.LOGSUMEXP) and is_inexact(dtype):
        return [jax.ShapeDtypeStruct(shape, widened(dtype))] * 2
    return [jax.ShapeDtypeStruct(shape, dtype)]


def masked(monoid: Monoid, carry: Carry, real: Array, axis: int, x: Array) -> Array:
    """`x`, ready to be added: frames that do not exist change nothing."""
    x = x.astype(carry[0].dtype) if len(carry) > 1 else x
    return where(along(real, axis, x), x, monoid.identity(x.dtype))


def plus(monoid: Monoid, carry: Carry, x: Array) -> Carry:
    if len(carry) == 1:
        return (COMBINE[monoid](carry[0], x),)
    before, lost = carry
    if monoid is Monoid.SUM:
        x = x + lost
        total = before + x
        return total, _finite(lax.stop_gradient(x - (total - before)))
    plain = COMBINE[monoid](before, x)
    missed = lax.stop_gradient(jnp.log1p(jnp.exp(x - before)) + lost - (plain - before))
    missed = _finite(jnp.where(x <= before, missed, 0))
    total = plain + missed
    return total, _finite(lax.stop_gradient(missed - (total - plain)))


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)
