"""A state that decays, takes in a key at every frame, and is read by a query."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define import totals
from pulsejax._define.arrays import Array, along, greatest_product, where
from pulsejax._define.totals import Carry
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.nodes import Decaying, Role

Operands: TypeAlias = dict[Role, list[Array]]

_NEUTRAL = {Role.GAIN: 1, Role.KEY_LOG: -np.inf, Role.QUERY_LOG: -np.inf}  # where no frame is; others are zero
_RANGE = 0.92  # the share of a float's exponent range that a term's factors may take, which leaves room for a sum
_FAINTEST_KEY = -40  # as a logarithm. A key of zero keeps a finite weight, because it has a derivative.


def carry_of(kind: Decaying, shapes: Sequence[tuple[int, ...]], dtype: Any) -> list[jax.ShapeDtypeStruct]:
    """The state, what its rounding has lost, and of a sum the largest key so far. Logarithmic keys add their peak."""

    def spanned(*roles: Role) -> tuple[int, ...]:
        return np.broadcast_shapes(*(s[1:] for s, role in zip(shapes, kind.roles, strict=True) if role in roles))

    weights = Role.GAIN, Role.RATE, Role.KEY_LOG
    carry = [jax.ShapeDtypeStruct(spanned(*weights, Role.KEY), dtype)] * 2
    if kind.monoid is Monoid.MAX:
        return carry
    real = jnp.finfo(dtype).dtype
    carry.append(jax.ShapeDtypeStruct((), real))
    return [*carry, jax.ShapeDtypeStruct(spanned(*weights), real)] if _has_peak(kind) else carry


def _has_peak(kind: Decaying) -> bool:
    return kind.monoid is Monoid.SUM and Role.KEY_LOG in kind.roles


def start(kind: Decaying, carry: Carry) -> Carry | None:
    if kind.monoid is Monoid.MAX:
        return jnp.full_like(carry[0], -np.inf), jnp.zeros_like(carry[1])
    if _has_peak(kind):
        return *map(jnp.zeros_like, carry[:-1]), jnp.full_like(carry[-1], jnp.finfo(carry[-1].dtype).min)
    return None


def advance(kind: Decaying, carry: Carry, real: Array, *arrays: Array) -> tuple[Array, Array, Carry]:
    """The result at each frame, whether that is out of range, and the new carry."""
    operands: Operands = {role: [] for role in Role}
    for role, x in zip(kind.roles, arrays, strict=True):
        x = jnp.broadcast_to(x, (len(real), *x.shape[1:]))
        operands[role].append(where(along(real, 0, x), x, _NEUTRAL.get(role, 0)))
    if kind.monoid is Monoid.MAX:
        y, carry = _maximum(carry, operands)
        return y, _of_frames(jnp.isnan(y)), carry
    y, (state, lost, *peak) = _sum(kind, carry, operands)
    keys, queries = ([_of_frames(jnp.abs(x)) for x in operands[role]] for role in (Role.KEY, Role.QUERY))
    largest = jnp.maximum(carry[2], greatest_product(keys).max())
    is_safe = greatest_product([largest, *queries]) < float(jnp.finfo(y.dtype).max) ** _RANGE
    return y, ~is_safe | _of_frames(~(jnp.abs(y) < np.inf)), (state, lost, largest, *peak)


def _of_frames(x: Array) -> Array:
    return x.max(tuple(range(1, x.ndim)))


def _product(factors: Sequence[Array]) -> Array:
    return functools.reduce(jnp.multiply, factors)


def _total(parts: Sequence[Array], like: Array) -> Array:
    return functools.reduce(jnp.add, parts) if parts else jnp.zeros((len(like), *[1] * (like.ndim - 1)), like.dtype)


def _frames(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> tuple[Any, Any]:
    if len(jax.tree.leaves(xs)[0]) > 1:
        return lax.scan(step, carry, xs)
    carry, ys = step(carry, jax.tree.map(lambda x: x[0], xs))
    return carry, jax.tree.map(lambda y: y[None], ys)


def _maximum(carry: Carry, operands: Operands) -> tuple[Array, Carry]:
    like = operands[Role.KEY_LOG][0]
    rate, key, query = (_total(operands[role], like) for role in (Role.RATE, Role.KEY_LOG, Role.QUERY_LOG))

    def step(old: Carry, frame: tuple[Array, Array]) -> tuple[Carry, Array]:
        best, lost = totals.plus(Monoid.SUM, old, frame[0])
        new = jnp.maximum(best, frame[1])
        return (new, jnp.where(new == best, lost, 0)), new

    carry, best = _frames(step, carry, (rate, key))
    return best + query, carry


def _relative_to_peak(peak: Array, operands: Operands, rate: Array) -> tuple[Array, Array, Array]:
    """The peak at each frame, and relative to that the rate and the key's weight. Any peak gives the same sum."""
    logs = _total(operands[Role.KEY_LOG], rate)
    others = tuple(1 + axis for axis, n in enumerate(peak.shape) if n == 1)
    size = _product([jnp.abs(x).max(others, keepdims=True) for x in operands[Role.KEY]])
    heights = logs.real + jnp.clip(jnp.log(size), _FAINTEST_KEY, 0)
    falls = _total([rate.real, *(jnp.log(jnp.abs(x)) for x in operands[Role.GAIN])], rate)

    def step(old: Array, frame: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        new = jnp.maximum(jnp.maximum(old + frame[0], frame[1]), jnp.finfo(old.dtype).min)
        return new, (new, old - new)

    peaks, drops = _frames(step, lax.stop_gradient(peak), lax.stop_gradient((falls, heights)))[1]
    return peaks, rate + drops.astype(rate.dtype), jnp.exp(logs - peaks.astype(rate.dtype))


def _sum(kind: Decaying, carry: Carry, operands: Operands) -> tuple[Array, Carry]:
    keys, queries, logs = operands[Role.KEY], operands[Role.QUERY], operands[Role.QUERY_LOG]
    rate, rest = _total(operands[Role.RATE], keys[0]), ()
    if _has_peak(kind):
        peaks, rate, weight = _relative_to_peak(carry[-1], operands, rate)
        keys, logs, rest = [weight, *keys], [*logs, peaks.astype(rate.dtype)], (peaks[-1],)  # type: ignore[assignment]
    queries = [*queries, jnp.exp(_total(logs, rate))] if logs else queries
    has_rate = bool(operands[Role.RATE]) or _has_peak(kind)
    decays = _decays(operands[Role.GAIN], rate if has_rate else None)

    def step(old: Carry, frame: Any) -> tuple[Carry, Array]:
        (state, lost), (decay, key, query) = old, frame
        if decay:
            kept, change = decay
            state, lost = kept * state, (kept + change) * lost + change * state
        added = _product(key) + lost
        total = state + added
        y = _product([*query, total]).sum(tuple(axis - 1 for axis in kind.summed))
        return (total, lax.stop_gradient(added - (total - state))), y

    state, y = _frames(step, carry[:2], (decays, keys, queries))
    return y, (*state, *rest)


def _decays(gains: Sequence[Array], rate: Array | None) -> tuple[Array, ...]:
    """The decay as a sum of two. One near 1 is 1 and a small change, so that no rounding of it is compounded."""
    if rate is None and not gains:
        return ()
    if rate is None:
        whole = _product(gains)
        change = whole - 1
    else:
        whole, change = jnp.exp(rate), jnp.expm1(rate)
        if gains:
            whole, change = whole * _product(gains), change + whole * (_product(gains) - 1)
    is_near = jnp.abs(change) < 0.25
    return jnp.where(is_near, 1, whole), jnp.where(is_near, change, 0)
