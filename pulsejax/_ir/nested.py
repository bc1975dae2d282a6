"""Nodes that hold tiles of their own. A body sees every tile that comes before it in the step."""

import dataclasses
from collections.abc import Callable, Iterator

from pulsejax._ir.nodes import Node
from pulsejax._ir.steps import Key, Read, Tick, Tile, Tiles


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    tick: Tick
    tiles: Tiles
    results: tuple[Read, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Nested(Node):
    """A bundle of its bodies' results."""

    bodies: tuple[Body, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class ByFill(Nested):
    """The one body that its first input, a grid, names. They differ only in how much of a cache they read."""


@dataclasses.dataclass(frozen=True, eq=False)
class ByBlocks(Nested):
    """Its one body for a block at each of `offsets`, joined along time. Only the last may overlap the one before."""

    offsets: tuple[int, ...]


def walk(tiles: Tiles) -> Iterator[tuple[Key, Tile]]:
    """Every tile, those of a body before the tile that holds it."""
    for key, tile in tiles.items():
        for body in tile.node.bodies if isinstance(tile.node, Nested) else ():
            yield from walk(body.tiles)
        yield key, tile


def rewritten(tiles: Tiles, rewrite: Callable[[Tiles], Tiles]) -> Tiles:
    """Apply a rewrite to the tiles, and to those of every body."""

    def inner(tile: Tile) -> Tile:
        if not isinstance(tile.node, Nested):
            return tile
        bodies = tuple(dataclasses.replace(body, tiles=rewritten(body.tiles, rewrite)) for body in tile.node.bodies)
        return tile._replace(node=dataclasses.replace(tile.node, bodies=bodies))

    return rewrite({key: inner(tile) for key, tile in tiles.items()})
