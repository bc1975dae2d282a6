"""Faster forms of the reductions that XLA's CPU backend does one element at a time."""

import copy
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._plan.frame import Frame
from pulsejax._plan.ops import Map
from pulsejax._plan.reduce import MONOIDS
from pulsejax._plan.sliding import Sliding
from pulsejax._plan.values import Read, Tile
from pulsejax._trace.graph import Eqn

_SUMMED_LENGTHS = range(33, 4097)
_SHORTEST_WINDOW = 16


def row_sums(key: Read, frame: Frame) -> Tile | None:
    """A sum over the last axis, as a product with ones: one vectorised call, where XLA's reduction makes two."""
    op: Any = key.value.op
    if key.value.dtype != np.float32 or len(op.needs) != 1 or op.needs[0].where[:-1] != key.value.coords:
        return None
    if (op.params if isinstance(op, Map) else getattr(op, "kind", None)) != "reduce_sum":
        return None
    original, op = op.apply, copy.copy(op)

    def apply(*args: Any) -> Any:
        x = args[-1]
        if x.shape[-1] not in _SUMMED_LENGTHS:
            return original(*args)
        return (x.reshape(-1, x.shape[-1]) @ jnp.ones(x.shape[-1], x.dtype)).reshape(x.shape[:-1])

    op.apply = apply
    return op.tile(key.value, frame, key.spans)


def long_pooling(key: Read, tile: Tile) -> Tile | None:
    """A long window along time, from windows of 1, 2, 4, ... frames, each made of two of the last."""
    op, (axis, *_) = key.value.op, (*key.value.axes, 0)
    if not (isinstance(op, Sliding) and isinstance(eqn := op.params, Eqn) and key.value.dtype == np.float32):
        return None
    monoid, reach = MONOIDS.get(eqn.name.replace("_window", "")), op.reach.get(axis)
    others = [op.reach.get(a) for a in range(len(key.value.shape)) if a != axis]
    if monoid is None or reach is None or any(r is None or r[1:] != (1, 1, 1) for r in others):
        return None
    if reach.taps < _SHORTEST_WINDOW or reach.dilation > 1 or reach.stride > 2:
        return None

    def compute(x: Any) -> Any:
        count, total, start, size = x.shape[axis] - reach.taps + 1, None, 0, 1
        while size <= reach.taps:
            if reach.taps & size:
                part = lax.slice_in_dim(x, start, start + count, reach.stride, axis)
                total, start = part if total is None else monoid.combine(total, part), start + size
            if 2 * size <= reach.taps:
                x = monoid.combine(lax.slice_in_dim(x, 0, -size, axis=axis), lax.slice_in_dim(x, size, None, axis=axis))
            size *= 2
        return total

    return tile._replace(compute=compute)
