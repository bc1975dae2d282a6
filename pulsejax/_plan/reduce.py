"""A reduction over one time axis, of which each result needs only a window: the keys that a mask lets it see."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._index.coords import at, coordinates
from pulsejax._index.expr import Size, both, ge, lt, unbounded
from pulsejax._plan.frame import Frame
from pulsejax._plan.ops import where
from pulsejax._plan.values import Grid, Key, Need, Op, Read, Spans, Tile, Value

KEY = unbounded("key", 0)  # the position on the axis that is reduced


def lowest(dtype: Any) -> Any:
    return False if dtype == bool else jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf


def highest(dtype: Any) -> Any:
    return True if dtype == bool else jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else np.inf


class Monoid(NamedTuple):
    combine: Callable[[Any, Any], Any]
    identity: Callable[[Any], Any]  # of a dtype


MONOIDS = {
    "reduce_sum": Monoid(jnp.add, lambda _: 0),
    "reduce_prod": Monoid(lax.mul, lambda _: 1),
    "reduce_max": Monoid(lax.max, lowest),
    "reduce_min": Monoid(lax.min, highest),
    "reduce_or": Monoid(lax.bitwise_or, lambda _: 0),
    "reduce_xor": Monoid(lax.bitwise_xor, lambda _: 0),
    "reduce_and": Monoid(lax.bitwise_and, lambda dtype: np.invert(np.zeros((), dtype)).item()),
}


class Reduce(Op):
    """`apply(*tiles)` reduces over the axis that the operands index by KEY.

    Outside `live` the terms change nothing. `fill` is the highest finite mask fill that a maximum leaves out.
    """

    def __init__(
        self,
        kind: str,
        apply: Callable[..., Any],
        operands: Sequence[Need],
        size: Size,
        live: Size,
        fill: float | None = None,
        params: Any = None,
    ) -> None:
        self.kind, self.apply, self.size, self.live, self.fill, self.params = kind, apply, size, live, fill, params
        self.needs = [need._replace(when=both(lt(KEY, size), live)) for need in operands]

    def keys(self, value: Value, frame: Frame, spans: Spans) -> list[Any]:
        """The spans of keys that some result in the tile can see."""
        live = frame.resolve(at(self.needs[0].when, value.shape, frame.positions(value.shape, spans)))
        return frame.cover(KEY, both(frame.exists(value.shape, spans), live), self.size, value)

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        monoid, segments = MONOIDS[self.kind], self.keys(value, frame, spans)
        zeroed = self.kind == "reduce_sum"
        inputs: list[Key] = []
        for segment in segments:
            placed = {KEY: segment} | {value.coords[axis]: span for axis, span in zip(value.axes, spans, strict=True)}
            for x, index, _ in self.needs:
                own = tuple(placed[index[axis]] for axis in x.axes)
                shape = x.tile_shape(own)
                key = segment.start + coordinates(shape, "u")[index.index(KEY)]
                keep = 1 if zeroed else frame.resolve(both(ge(key), lt(key, self.size)))
                fresh = 1 if segment is segments[0] else ge(key, segments[0].size)  # the window may overlap the head
                inputs += [Read(x, own, zeroed), Grid(both(keep, fresh), shape)]

        def compute(*tiles: Any) -> Any:
            kept = [where(keep, x, monoid.identity(x.dtype)) for x, keep in zip(tiles[::2], tiles[1::2], strict=True)]
            count = len(self.needs)
            return functools.reduce(
                monoid.combine, (self.apply(*kept[k : k + count]) for k in range(0, len(kept), count))
            )

        return Tile(inputs, compute)
