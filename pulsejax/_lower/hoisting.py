"""What `bind` computes once: the constants that steps read, and the tiles that are the same at every step."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from pulsejax._facts import masks
from pulsejax._ir.nested import walk
from pulsejax._ir.ops import Choose, Index, Literal, Map
from pulsejax._ir.steps import Grid, Key, Read, Step, Tile, Tiles
from pulsejax._ir.values import Value, ancestors, frame_size


class Static(NamedTuple):
    stored: list[Read]
    tiles: Tiles  # those, and what they are made from


def is_trivial(value: Value) -> bool:
    """A number, or a broadcast: written into the program rather than stored."""
    op = value.op
    if isinstance(op, Literal):
        return isinstance(op.array, np.ndarray) and op.array.size <= 1
    if not isinstance(op, Map) or value.dtype is None:
        return False
    spreads = op.moves and len(op.needs) == 1 and frame_size(value.shape) > frame_size(op.needs[0].value.shape)
    return spreads or not op.needs or masks.uniform(value) is not None


def stored_constants(read: Sequence[Value], followers: Set[Value], held: Set[Value]) -> list[Value]:
    """Short of those that are cheaper to make again than to load, and of the `followers` of a stream's controls."""

    def is_made_again(value: Value) -> bool:
        return value not in held if value in followers else is_trivial(value)

    return [x for x in ancestors(read, through=is_made_again) if not (is_made_again(x) or x in held)]


def static_tiles(step: Step, followers: Set[Value]) -> Static:
    """Such as the projection of a relative position table."""
    static: dict[Key, Tile] = {}

    def is_static(key: Key) -> bool:
        if isinstance(key, Grid):
            return step.tick.is_static(key)
        return key in static or (isinstance(key, Read) and not key.value.timed and key.value not in followers)

    for key, tile in walk(step.tiles):
        if isinstance(key, Read) and not key.value.data and all(map(is_static, tile.inputs)):
            static[key] = tile
    used = [k for key, tile in walk(step.tiles) if key not in static for k in tile.inputs if k in static]
    worthwhile: dict[Read, None] = {}
    while used:
        key = used.pop()
        assert isinstance(key, Read)
        op = key.value.op
        if isinstance(op, (Index, Choose)) or (isinstance(op, Map) and op.moves):
            used += [k for k in static[key].inputs if k in static]
        else:
            worthwhile[key] = None
    return Static(list(worthwhile), static)
