"""The buffers that hold a stream's past: its latest frames (`history`), and its first ones (`head`)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._plan.ops import where
from pulsejax._plan.view import window


@dataclasses.dataclass(frozen=True)
class Access:
    """`fn(axis, start, *arrays)` on buffers whose time is on `axis`. A lowering may reorder their axes."""

    fn: Callable[..., Any]
    axis: int

    def __call__(self, start: Any, *arrays: Any) -> Any:
        return self.fn(self.axis, start, *arrays)


def recall(size: int, axis: int, start: Any, chunk: Any, history: Any = None) -> Any:
    """`size` frames from `start`, counted from the chunk's first. Frames that neither holds are zero."""
    kept = 0 if history is None else history.shape[axis]
    if isinstance(start, np.ndarray) and (start >= 0 or history is None):
        return window(chunk, axis, int(start), size)
    if isinstance(start, np.ndarray) and start + size <= 0:
        return window(history, axis, kept + int(start), size)
    if isinstance(start, np.ndarray):
        parts = window(history, axis, kept + int(start), -int(start)), window(chunk, axis, 0, size + int(start))
        return lax.concatenate(parts, axis)
    return part(size, axis, start + kept, chunk if history is None else lax.concatenate([history, chunk], axis))


def part(size: int, axis: int, start: Any, x: Any) -> Any:
    """`window` for a start that may be traced."""
    if isinstance(start, np.ndarray):
        return window(x, axis, int(start), size)
    index = start + jnp.arange(size, dtype=start.dtype)
    return jnp.take(x, jnp.where(index < 0, x.shape[axis], index), axis, mode="fill", fill_value=x.dtype.type(0).item())


def capture(fits: bool, axis: int, start: Any, chunk: Any, head: Any) -> Any:
    """Write the chunk, which begins at frame `start`, into the head, in place. `fits` promises no overhang."""
    if fits:
        return lax.dynamic_update_slice_in_dim(head, chunk, start, axis)
    size = min(chunk.shape[axis], head.shape[axis])
    first = jnp.clip(start, 0, head.shape[axis] - size)
    index = first - start + jnp.arange(size, dtype=first.dtype)
    new = ((index >= 0) & (index < chunk.shape[axis])).reshape([-1 if a == axis else 1 for a in range(head.ndim)])
    merged = where(new, jnp.take(chunk, index, axis, mode="clip"), lax.dynamic_slice_in_dim(head, first, size, axis))
    return lax.dynamic_update_slice_in_dim(head, merged, first, axis)
