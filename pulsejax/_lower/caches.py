"""Keep cached keys and values in the layout that their matrix product reads, so that no step transposes a cache."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._plan.plan import Step
from pulsejax._plan.state import Access
from pulsejax._plan.values import Read, Tile, Value, Written
from pulsejax._trace.graph import Eqn
from pulsejax._trace.run import rebind


class CachedProduct(NamedTuple):
    tile: Tile
    cache: Value
    order: tuple[int, ...]


def cached_product(key: Read, step: Step) -> CachedProduct | None:
    """A product with one operand from a cache, as `[batch, rows, depth] @ [batch, depth, columns]`, the cache last."""
    eqn = getattr(key.value.op, "params", None)
    if not (isinstance(eqn, Eqn) and eqn.name == "dot_general"):
        return None
    reads = [k for k in step.tiles[key].inputs if isinstance(k, Read)][:2]
    sizes = [np.prod(read.value.tile_shape(read.spans)) for read in reads]
    cached = [
        side for side, read in enumerate(reads) if isinstance(getattr(step.tiles.get(read), "compute", 0), Access)
    ]
    if not cached:
        return None
    side = max(cached, key=sizes.__getitem__)
    contracted, batch = eqn.params["dimension_numbers"]
    free = [[a for a in range(len(reads[k].value.shape)) if a not in (*contracted[k], *batch[k])] for k in (0, 1)]
    orders = (*batch[1 - side], *free[1 - side], *contracted[1 - side]), (*batch[side], *contracted[side], *free[side])
    batches, rows, depth = len(batch[0]), len(free[1 - side]), len(contracted[0])

    def multiply(*tiles: Any) -> Any:
        x, cache = lax.transpose(tiles[1 - side], orders[0]), lax.transpose(tiles[side], orders[1])
        summed = tuple(range(batches + rows, x.ndim)), tuple(range(batches, batches + depth))
        (y,) = rebind(eqn, [x, cache], dimension_numbers=(summed, (tuple(range(batches)),) * 2))
        return y if side else jnp.moveaxis(y, range(batches, batches + rows), range(y.ndim - rows, y.ndim))

    op: Any = copy.copy(key.value.op)
    op.apply = lambda *args: multiply(*args[-2:])
    return CachedProduct(op.tile(key.value, step.frame, key.spans), reads[side].value, orders[1])


def in_layout(key: Any, tile: Tile, layouts: Mapping[Value, Sequence[int]]) -> Tile:
    """A read or write of a buffer, done in its layout. XLA cancels the transposes against their neighbours."""
    if not isinstance(access := tile.compute, Access):
        return tile
    if (order := layouts.get(key.kept.value if isinstance(key, Written) else key.value)) is None:
        return tile
    return tile._replace(compute=functools.partial(_permuted, Access(access.fn, order.index(access.axis)), order))


def _permuted(access: Access, order: Sequence[int], start: Any, *arrays: Any) -> Any:
    return lax.transpose(access(start, *(lax.transpose(x, order) for x in arrays)), np.argsort(order).tolist())
