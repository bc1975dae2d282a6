"""Reads and writes of the buffers that hold a stream's past. Frames that no buffer holds read as zero."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define.arrays import Array, along, where, window
from pulsejax._ir.nodes import Buffer, Capture, ReadHead, Recall, Shift


def access(node: Buffer, shape: tuple[int, ...], inputs: Sequence[Array]) -> Array:
    match node:
        case Recall(axis):
            return _recall(shape[axis], axis, *inputs)
        case Shift(axis):
            chunk, history = inputs
            size = history.shape[axis]
            return _recall(size, axis, np.array(chunk.shape[axis] - size), chunk, history)
        case ReadHead(axis):
            return _part(shape[axis], axis, *inputs)
        case Capture():
            return _capture(node, *inputs)
    raise TypeError(f"{node} has no definition")


def _recall(size: int, axis: int, start: Array, chunk: Array, history: Array | None = None) -> Array:
    if history is None:
        return _part(size, axis, start, chunk)
    kept = history.shape[axis]
    if not isinstance(start, np.ndarray):
        return _part(size, axis, start + kept, lax.concatenate([history, chunk], axis))
    if start >= 0:
        return window(chunk, axis, int(start), size)
    if start + size <= 0:
        return window(history, axis, kept + int(start), size)
    parts = window(history, axis, kept + int(start), -int(start)), window(chunk, axis, 0, size + int(start))
    return lax.concatenate(parts, axis)


def _part(size: int, axis: int, start: Array, x: Array) -> Array:
    """`window` for a start that may be traced."""
    if isinstance(start, np.ndarray):
        return window(x, axis, int(start), size)
    index = start + jnp.arange(size, dtype=start.dtype)
    return jnp.take(x, jnp.where(index < 0, x.shape[axis], index), axis, mode="fill", fill_value=x.dtype.type(0).item())


def _capture(node: Capture, start: Array, chunk: Array, head: Array) -> Array:
    """The write is in place, and touches no more of the head than the chunk covers."""
    axis = node.axis
    if node.stop <= head.shape[axis]:
        return lax.dynamic_update_slice_in_dim(head, chunk, start, axis, allow_negative_indices=False)
    size = min(chunk.shape[axis], head.shape[axis])
    first = jnp.clip(start, 0, head.shape[axis] - size)
    index = first - start + jnp.arange(size, dtype=first.dtype)
    new = along((index >= 0) & (index < chunk.shape[axis]), axis, head)
    merged = where(new, jnp.take(chunk, index, axis, mode="clip"), lax.dynamic_slice_in_dim(head, first, size, axis))
    return lax.dynamic_update_slice_in_dim(head, merged, first, axis)
