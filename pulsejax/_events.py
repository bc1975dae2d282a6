"""Outputs whose count the data decides. The plan streams an ordinary array, and a listing picks the events from it."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax import _compat


class Hits(NamedTuple):
    """The first `count` rows of `indices` are coordinates. The rest are -1."""

    indices: jax.Array
    count: jax.Array  # type: ignore[assignment]


class Picked(NamedTuple):
    """The first `count` of `frames` are those that the mask picks. The rest are zero."""

    frames: jax.Array
    count: jax.Array  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """The array is a mask."""

    name = "nonzero"

    def padded(self, mask: jax.Array) -> Hits:
        return Hits(jnp.argwhere(mask, size=mask.size, fill_value=-1), jnp.count_nonzero(mask))

    def whole(self, mask: jax.Array) -> jax.Array:
        return jnp.argwhere(mask)

    def piece(self, mask: np.ndarray, axis: int, first: int) -> np.ndarray:
        """The mask begins at frame `first` of the stream."""
        found = np.argwhere(mask).astype(np.int64)
        found[:, axis] += first
        return found


@dataclasses.dataclass(frozen=True)
class Frames:
    """Each row of the array is a flattened frame and then its mask, so that the two share one delay."""

    shape: tuple[int, ...]
    name = "compress"

    def padded(self, rows: jax.Array) -> Picked:
        mask = rows[:, -1] != 0
        frames = jnp.compress(mask, rows[:, :-1], 0, size=len(rows))
        return Picked(frames.reshape(len(rows), *self.shape), jnp.count_nonzero(mask))

    def whole(self, rows: Any) -> Any:
        picked = rows[rows[:, -1] != 0, :-1]
        return picked.reshape(len(picked), *self.shape)

    def piece(self, rows: np.ndarray, axis: int, first: int) -> np.ndarray:
        return self.whole(rows)


Listing = Coordinates | Frames


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class EventsOutput:
    """What `nonzero` and `compress` give while pulsejax traces: it can be returned, and nothing else."""

    array: Any
    listing: Listing = dataclasses.field(metadata={"static": True})


def listed(listing: Listing, array: jax.Array) -> Any:
    return listing.padded(array) if isinstance(array, jax.core.Tracer) else listing.whole(array)


def _output(listing: Listing, array: jax.Array) -> Any:
    return EventsOutput(array, listing) if _compat.is_substituting() else listed(listing, array)


def nonzero(mask: jax.Array) -> Any:
    """The coordinates of the nonzero elements of `mask`, one per row, for a function to return. Time is axis 0.

    Under `jax.jit` and from `model.step`, where sizes are fixed, the result is `Hits(indices, count)`.

    >>> nonzero(jnp.array([0, 3, 0, 1])).tolist()
    [[1], [3]]
    """
    return _output(Coordinates(), jnp.asarray(mask).astype(bool))


def compress(mask: jax.Array, x: jax.Array) -> Any:
    """`x[mask]`, for a function to return. Time is axis 0 of `x`, and the only axis of `mask`.

    Under `jax.jit` and from `model.step`, where sizes are fixed, the result is `Picked(frames, count)`.

    >>> compress(jnp.array([False, True, True]), jnp.array([7, 8, 9])).tolist()
    [8, 9]
    """
    mask, x = jnp.asarray(mask).astype(bool), jnp.asarray(x)
    if mask.ndim != 1 or mask.shape != x.shape[:1]:
        raise ValueError(f"compress needs one boolean for each frame, but mask has shape {mask.shape} and x {x.shape}")
    flat = x.reshape(len(x), math.prod(x.shape[1:]))
    return _output(Frames(x.shape[1:]), jnp.concatenate([flat, mask[:, None].astype(x.dtype)], 1))
