"""Maxima and minima that are taken in parts. Offline, tied elements share the gradient equally, so parts count them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define.arrays import Array
from pulsejax._ir.monoids import Monoid, is_float, widened
from pulsejax._ir.nodes import Combine, Fold

OF_UPDATE = {Combine.MAX: Monoid.MAX, Combine.MIN: Monoid.MIN}


class Extreme(NamedTuple):
    value: Array
    ties: Array  # how many elements have that value, as a float, which cannot wrap around


def shares_ties(monoid: Monoid | None, dtype: Any) -> bool:
    return monoid in (Monoid.MAX, Monoid.MIN) and is_float(dtype)


def carry_of(shape: tuple[int, ...], dtype: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape, np.float32)]


def of_tile(node: Fold, x: Array) -> Extreme:
    value = getattr(lax, node.monoid.value)(x, axes=node.axes)
    return Extreme(value, (x == jnp.expand_dims(value, node.axes)).sum(node.axes, dtype=np.float32))


def of_bins(combine: Combine, shape: tuple[int, ...], index: tuple[Array, ...], updates: Array) -> Extreme:
    empty = jnp.full(shape, OF_UPDATE[combine].identity(updates.dtype), updates.dtype)
    value = getattr(empty.at[index], combine.value)(updates, mode="drop")
    is_tied = updates == value.at[index].get(mode="clip")
    return Extreme(value, jnp.zeros(shape, np.float32).at[index].add(is_tied.astype(np.float32), mode="drop"))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def joined(monoid: Monoid, a: Extreme, b: Extreme) -> Extreme:
    value = (lax.max if monoid is Monoid.MAX else lax.min)(a.value, b.value)
    return Extreme(value, _ties_at(value, a) + _ties_at(value, b))


@joined.defjvp
def _(monoid: Monoid, parts: tuple[Extreme, ...], tangents: tuple[Extreme, ...]) -> tuple[Extreme, Extreme]:
    y = joined(monoid, *parts)
    a, b = (_ties_at(y.value, part).astype(widened(y.value.dtype)) for part in parts)
    total = jnp.maximum(a + b, 1)
    tangent = a / total * tangents[0].value.astype(a.dtype) + b / total * tangents[1].value.astype(a.dtype)
    return y, Extreme(tangent.astype(y.value.dtype), jnp.zeros_like(y.ties))


def _ties_at(value: Array, part: Extreme) -> Array:
    return jnp.where(part.value == value, part.ties, 0)
