"""Gather and scatter on tiles."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define.arrays import Array, take
from pulsejax._ir.nodes import Combine, Gather, Update

_MOST_OVERLAPS = 64


def gather(node: Gather, shape: tuple[int, ...], flat: Array, pieces: Sequence[Array]) -> Array:
    for axis, count in reversed(node.pieces):
        pieces = [lax.concatenate(pieces[k : k + count], axis) for k in range(0, len(pieces), count)]
    (x,), carried = pieces, dict(node.carried)
    if x.size == 0 or 0 in shape:
        return jnp.zeros(shape, x.dtype)
    before = [axis for axis in carried if not node.moved or axis < node.moved[0]]
    after = [axis for axis in carried if axis not in before]
    order = [*before, *node.moved, *after]
    x = lax.transpose(x, order + [axis for axis in range(x.ndim) if axis not in order])
    x = x.reshape(*x.shape[: len(before)], -1, *(shape[carried[axis]] for axis in after))
    sizes = [n if axis in node.targets else 1 for axis, n in enumerate(shape)]
    flat = np.broadcast_to(flat, sizes) if isinstance(flat, np.ndarray) else jnp.broadcast_to(flat, sizes)
    x = take(x, len(before), flat.reshape([shape[axis] for axis in node.targets]))
    axes = [*(carried[axis] for axis in before), *node.targets, *(carried[axis] for axis in after)]
    return lax.broadcast_in_dim(lax.transpose(x, np.argsort(axes).tolist()), shape, sorted(axes))


def update(node: Update, target: Array, pairs: Sequence[Array]) -> Array:
    flat: Array = jnp.ravel(target)
    if len(pairs) > 2 and node.combine in (Combine.MAX, Combine.MIN):  # tied updates share the gradient in one scatter
        spread = [jnp.broadcast_arrays(*pair) for pair in zip(pairs[::2], pairs[1::2], strict=True)]
        pairs = [jnp.concatenate([x.ravel() for x in xs]) for xs in zip(*spread, strict=True)]
    for updates, index in zip(pairs[::2], pairs[1::2], strict=True):
        flat = _scatter(node.combine, flat, updates, index)
    return flat.reshape(target.shape)


def _scatter(combine: Combine, target: Array, updates: Array, index: Array) -> Array:
    if isinstance(index, np.ndarray) and combine is Combine.ADD:
        sources = _inverse(np.broadcast_to(index, updates.shape).ravel(), target.size)
        if sources is not None:  # where each update lands is known, so the scatter is a few gathers
            padded = jnp.pad(updates.ravel(), (0, 1))
            return sum((take(padded, 0, row) for row in sources), target)
    places = jnp.asarray(target).at[jnp.broadcast_to(index, updates.shape).ravel()]
    return getattr(places, combine.value)(updates.ravel(), mode="drop")


def _inverse(index: np.ndarray, size: int) -> np.ndarray | None:
    """Rows that list, for each target, the updates that land on it, then `len(index)` for none."""
    order = np.argsort(index, kind="stable")
    order = order[index[order] < size]
    targets = index[order]
    rank = np.arange(len(order)) - np.searchsorted(targets, targets)
    if rank.max(initial=0) >= _MOST_OVERLAPS:
        return None
    rows = np.full((rank.max(initial=-1) + 1, size), len(index), np.int32)
    rows[rank, targets] = order
    return rows
