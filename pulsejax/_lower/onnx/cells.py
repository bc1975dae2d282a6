"""Scans over time that may be a GRU are kept whole, so that `gru` can tell."""

import dataclasses

from pulsejax._ir import nodes
from pulsejax._ir.steps import Tile, Tiles


def with_whole_cells(tiles: Tiles) -> Tiles:
    return {key: _kept_whole(tile) for key, tile in tiles.items()}


def _kept_whole(tile: Tile) -> Tile:
    if not (isinstance(tile.node, nodes.Advance) and isinstance(scan := tile.node.accumulator, nodes.Scan)):
        return tile
    names = [eqn.name for eqn in scan.body.eqns]
    if (scan.carries, names.count("tanh")) != (1, 1) or "logistic" not in names:
        return tile
    return tile._replace(node=dataclasses.replace(tile.node, accumulator=dataclasses.replace(scan, stays_whole=True)))
