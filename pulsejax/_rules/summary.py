"""Reductions over all of time, from accumulators of constant size."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pulsejax._index.coords import Shape, coordinates
from pulsejax._plan.builder import Builder
from pulsejax._plan.ops import where
from pulsejax._plan.recurrence import Carry, Final, Recurrence, along, recur
from pulsejax._plan.reduce import MONOIDS, Monoid, highest, lowest
from pulsejax._plan.values import Value
from pulsejax._trace.graph import Eqn
from pulsejax._trace.run import rebind


class Total:
    """A running total. A float sum also carries what rounding has lost, so that it does not drift on long streams."""

    def __init__(self, monoid: Monoid, shape: Any, dtype: Any) -> None:
        self.monoid, self.shape, self.dtype = monoid, shape, dtype
        self.compensated = monoid is MONOIDS["reduce_sum"] and jnp.issubdtype(dtype, jnp.inexact)
        wide = jnp.promote_types(dtype, jnp.float32) if self.compensated else dtype
        self.carry = [jax.ShapeDtypeStruct(shape, wide)] * (1 + self.compensated)
        self.start = None if monoid.identity(dtype) == 0 else self._identity

    def _identity(self, *_: Any) -> Carry:
        return (jnp.full(self.shape, self.monoid.identity(self.dtype), self.dtype),)

    def masked(self, real: Any, axis: int, x: Any) -> Any:
        x = where(along(real, axis, x), x, self.monoid.identity(x.dtype))
        return x.astype(self.carry[0].dtype) if self.compensated else x

    def plus(self, carry: Carry, x: Any) -> Carry:
        if not self.compensated:
            return (self.monoid.combine(carry[0], x),)
        x = x + carry[1]
        total = carry[0] + x
        lost = lax.stop_gradient(x - (total - carry[0]))
        return total, jnp.where(jnp.isfinite(lost), lost, 0)

    def read(self, carry: Carry) -> Any:
        return carry[0].astype(self.dtype)


def accumulate(
    b: Builder, kind: str, apply: Callable[..., Any], operands: Sequence[Value], shape: Shape, dtype: Any = None
) -> Value:
    """`apply(*tiles)` reduces one tile over time."""
    total = Total(MONOIDS[kind], shape, dtype or operands[0].dtype)

    def advance(carry: Carry, real: Any, *tiles: Any) -> tuple[Carry]:
        masked = [total.masked(real, x.axes[0], tile) for x, tile in zip(operands, tiles, strict=True)]
        return (total.plus(carry, apply(*masked)),)

    size = operands[0].shape[operands[0].axes[0]]
    running = recur(b, Recurrence(operands, size, total.carry, advance, total.start))
    return b.add(Final(running, total.read), shape, total.dtype)


def position_of_best(b: Builder, eqn: Eqn, x: Value) -> Value:
    (axis,), (out,) = x.axes, eqn.outputs
    worst = (lowest if eqn.name == "argmax" else highest)(x.dtype)
    positions = b.index(coordinates((x.shape[axis],))[0], (x.shape[axis],), out.dtype)

    def advance(carry: Carry, real: Any, tile: Any, at: Any) -> tuple[Carry]:
        # The best so far goes first, so that it wins ties as an earlier frame does offline.
        at = jnp.broadcast_to(along(at, axis, tile), tile.shape)
        new = where(along(real, axis, tile), tile, worst), at
        both = [jnp.concatenate([jnp.expand_dims(old, axis), y], axis) for old, y in zip(carry, new, strict=True)]
        best = jnp.expand_dims(rebind(eqn, both[:1])[0], axis)
        return (tuple(jnp.take_along_axis(y, best, axis).squeeze(axis) for y in both),)

    def start(*_: Any) -> Carry:
        return jnp.full(out.shape, worst, x.dtype), jnp.zeros(out.shape, out.dtype)

    carry = [jax.ShapeDtypeStruct(out.shape, dtype) for dtype in (x.dtype, out.dtype)]
    running = recur(b, Recurrence([x, positions], x.shape[axis], carry, advance, start))
    return b.add(Final(running, lambda carry: carry[1]), out.shape, out.dtype)
