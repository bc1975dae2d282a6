"""Long histories as rings, so that a step costs what it reads and writes rather than what it keeps.

The logical state, which users see and files hold, has every history in order. In the physical state of a live stream
a long one is a ring with a cursor of its own, whatever the clock does.

A ring of `capacity` frames is stored twice over, and a step writes its frames at the cursor and again `capacity` later.
What lies before the second copy is then always the latest frames, in order, so no read wraps. A write may run past the
first copy into the second, or past that into `room` for one step: it is the frames of the next lap, which belong there.
The start of the first copy then stays stale, but `capacity` exceeds the history by `room`, so nothing reads it.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define.arrays import Array, window
from pulsejax._ir import nodes
from pulsejax._ir.nested import rewritten, walk
from pulsejax._ir.steps import Kept, Key, Store, Tile, Tiles, Written
from pulsejax._plan.plan import Plan

MOST_PULSES = 16  # in one step over rings


class Ring(NamedTuple):
    axis: int
    history: int
    room: int

    @property
    def capacity(self) -> int:
        return self.history + self.room

    def filled(self, history: Array) -> tuple[Array, Array]:
        """The frames and the cursor."""
        padding = [(0, 0)] * history.ndim
        padding[self.axis] = self.room, self.capacity + self.room
        pad = np.pad if isinstance(history, np.ndarray) else jnp.pad
        return pad(history, padding), np.zeros((), np.int32)

    def in_order(self, frames: Array, cursor: Array) -> Array:
        if isinstance(frames, np.ndarray):
            return np.take(frames, cursor + self.room + np.arange(self.history), self.axis)
        return lax.dynamic_slice_in_dim(frames, cursor + self.room, self.history, self.axis)


@dataclasses.dataclass(frozen=True)
class RingWrite(nodes.Node):
    """The ring after this step. Inputs: this step's frames, and the ring."""

    ring: Ring


@dataclasses.dataclass(frozen=True)
class RingRead(nodes.Node):
    """As `Recall`, and then one more input: the ring after this step. XLA writes in place only before it reads."""

    ring: Ring


def choose_rings(plan: Plan, smallest_bytes: int, fewest_pulses: int, most_pulses: int) -> dict[Kept, Ring]:
    """The histories that are at least this large, and this many pulses long, for steps of up to `most_pulses`."""
    rings = {}
    for kept, size in plan.sizes.items():
        if kept.kind is Store.HISTORY:
            x, rate = kept.value, plan.delays.rate(kept.value)
            if math.prod(x.sized(size)) * x.dtype.itemsize >= smallest_bytes and size >= fewest_pulses * rate:
                rings[kept] = Ring(x.axes[0], size, most_pulses * rate)
    return rings


def with_rings(tiles: Tiles, rings: Mapping[Kept, Ring]) -> Tiles:
    found: dict[Key, Tile] = {}
    for key, tile in tiles.items():
        for _, inner in walk({key: tile}):
            for kept in (k for k in inner.inputs if isinstance(k, Kept) and k in rings):
                found.setdefault(Written(kept), Tile(RingWrite(rings[kept]), tiles[Written(kept)].inputs))
        found.setdefault(key, tile)
    return rewritten(found, lambda tiles: {key: _reading(tile, rings) for key, tile in tiles.items()})


def _reading(tile: Tile, rings: Mapping[Kept, Ring]) -> Tile:
    if isinstance(tile.node, nodes.Recall) and isinstance(kept := tile.inputs[-1], Kept) and kept in rings:
        return Tile(RingRead(rings[kept]), (*tile.inputs, Written(kept)))
    return tile


def access(node: RingWrite | RingRead, shape: tuple[int, ...], inputs: Sequence[Any]) -> Any:
    axis, capacity = node.ring.axis, node.ring.capacity
    if isinstance(node, RingWrite):
        chunk, (frames, cursor) = inputs
        assert chunk.shape[axis] <= node.ring.room
        for start in (cursor, cursor + capacity):
            frames = lax.dynamic_update_slice_in_dim(frames, chunk, start, axis, allow_negative_indices=False)
        cursor += chunk.shape[axis]
        return frames, lax.select(cursor >= capacity, cursor - capacity, cursor)
    start, chunk, (_, cursor), (frames, _) = inputs
    size, history, fresh = shape[axis], node.ring.history, chunk.shape[axis]
    if not isinstance(start, np.ndarray):
        index = start + jnp.arange(size, dtype=start.dtype)
        index = jnp.where((index >= -history) & (index < fresh), cursor + capacity + index, frames.shape[axis])
        return jnp.take(frames, index, axis, mode="fill", fill_value=frames.dtype.type(0).item())
    lo = min(max(int(start), -history), fresh)
    count = max(min(int(start) + size, fresh) - lo, 0)
    held = lax.dynamic_slice_in_dim(frames, cursor + (capacity + lo), count, axis, allow_negative_indices=False)
    return window(held, axis, int(start) - lo, size)
