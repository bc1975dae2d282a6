"""Sums of `weight * exp(log) * product(x)` about a running maximum and running means.

Subsets of the x are bit masks. The sums of all subsets let the sum be moved to other centres, in the end the true ones.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define import totals
from pulsejax._define.arrays import Array, along, greatest_product, where
from pulsejax._define.totals import Carry
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.nodes import Moments

_SAW_ZEROS, _SAW_FAINT, _SAW_NAN = 0.25, 0.5, np.inf


def carry_of(count: int, shape: tuple[int, ...], dtype: np.dtype) -> list[jax.ShapeDtypeStruct]:
    """The sums and what they have lost; the top of `log`; the mass of the weights; what was seen; the means.

    What was seen is 0 before the first term, one of the marks above, or else a bound on the terms of at least 1.
    """
    sums = totals.carry_of(Monoid.SUM, (2**count, *shape), dtype)
    return [*sums, *[jax.ShapeDtypeStruct(shape, sums[0].dtype)] * (3 + count)]


def start(carry: Carry) -> Carry:
    zeros = [jnp.zeros(x.shape, x.dtype) for x in carry]
    return (*zeros[:2], zeros[2] + jnp.finfo(carry[2].dtype).min, *zeros[3:])


def _moved(moments: Sequence[Array], offsets: Sequence[Array]) -> list[Array]:
    """From the sums for the x, to those for `x + offset`."""
    moments = list(moments)
    for k, offset in enumerate(offsets):
        moments = [m + offset * moments[s - 2**k] if s >> k & 1 else m for s, m in enumerate(moments)]
    return moments


def advance(kind: Moments, carry: Carry, real: Array, weight: Array, log: Array, *xs: Array) -> Carry:
    axis, moments, (top, mass, seen, *means) = kind.axis, carry[:2], carry[2:]
    log = where(along(real, axis, log), log.astype(top.dtype), -np.inf)
    weight, *ys = (totals.masked(Monoid.SUM, moments, real, axis, x) for x in (weight, *xs))
    counts = weight != 0 if kind.masked else along(real, axis, weight)
    is_nan = functools.reduce(jnp.logical_or, map(jnp.isnan, (weight, log, *ys)))
    sizes = [weight]
    new_top = lax.stop_gradient(jnp.maximum(top, log.max(axis, keepdims=True)))
    decay, weight = jnp.exp(top - new_top), weight * jnp.exp(log - new_top)
    # What a mask hides may be anything. Elsewhere a term of zero weight still has a derivative in that weight.
    ys = [jnp.where((weight == 0) & ~jnp.isfinite(y), mean, y) for y, mean in zip(ys, means, strict=True)]
    mass = lax.stop_gradient(mass * decay + jnp.abs(weight).sum(axis, keepdims=True))
    share = jnp.abs(weight) / jnp.where(mass == 0, 1, mass)
    new_means = [
        lax.stop_gradient(m + (share * (y - m)).sum(axis, keepdims=True)) for y, m in zip(ys, means, strict=True)
    ]
    sizes += [y - m for y, m in zip(ys, new_means, strict=True)]
    seen = jnp.maximum(seen, jnp.where(counts, jnp.where(is_nan, _SAW_NAN, _size(sizes)), 0).max(axis, keepdims=True))
    offsets = [old - new for old, new in zip(means, new_means, strict=True)]
    subsets = itertools.product(*([1, y - m] for y, m in zip(ys[::-1], new_means[::-1], strict=True)))
    added = jnp.stack([functools.reduce(jnp.multiply, parts, weight).sum(axis, keepdims=True) for parts in subsets])
    moments = totals.plus(Monoid.SUM, tuple(decay * jnp.stack(_moved(m, offsets)) for m in moments), added)
    return (*moments, new_top, mass, seen, *new_means)


def _size(factors: Sequence[Array]) -> Array:
    """What a term counts as having seen. A faint one may have lost digits to underflow."""
    bound = greatest_product(factors)
    info, term = jnp.finfo(bound.dtype), jnp.abs(functools.reduce(jnp.multiply, factors))
    mark = jnp.where(functools.reduce(jnp.logical_or, (x == 0 for x in factors)), _SAW_ZEROS, _SAW_FAINT)
    return jnp.where((bound == 1) & (term < info.tiny / info.eps), mark.astype(bound.dtype), jnp.fmin(bound, info.max))


def finish(kind: Moments, carry: Carry, factor: Array, shift: Array, *centres: Array) -> list[Array]:
    """The sum, whether it is out of range, and the largest exponent.

    It is out of range if the sum, its factor or a term overflowed, or is so large that another may have underflowed. A
    NaN that came in is no such case: offline gives it too.
    """
    top, seen, means = carry[2], carry[4] != 0, carry[5:]
    offsets = [mean + c for mean, c in zip(means, centres, strict=True)]
    moment = _moved(carry[0], offsets)[-1]
    # A sum of no terms is 0, whatever its factor is: a softmax over no frames divides by 0.
    shift, factor = (jnp.where(seen, x, 0) for x in (shift, factor))
    scale = jnp.exp(top + shift) * factor
    largest = jnp.finfo(top.dtype).max ** 0.8
    is_lost = ~(jnp.abs(moment) < largest) | ~(greatest_product([carry[4], scale, *offsets]) < largest)
    is_lost |= (carry[4] == _SAW_FAINT) & (jnp.abs(scale) > 1)
    is_nan = functools.reduce(jnp.logical_or, map(jnp.isnan, (factor, shift, *centres)), carry[4] == _SAW_NAN)
    return [jnp.squeeze(y, kind.axis) for y in (moment * scale, is_lost & seen & ~is_nan, top + shift)]
