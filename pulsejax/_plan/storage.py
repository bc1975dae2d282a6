"""What a stream must keep: whatever any step reads from before itself."""

from collections.abc import Iterable, Iterator

import jax

from pulsejax._ir import nodes
from pulsejax._ir.ops import Recurrence
from pulsejax._ir.steps import Kept, Read, Store, Tiles


def demands(tiles: Tiles) -> Iterator[tuple[Kept, int]]:
    """Each piece of state that the tiles read, and how many frames of it."""
    for key, (node, _) in tiles.items():
        if not isinstance(key, Read):
            continue
        if isinstance(node, nodes.Advance):
            yield Kept(key.value, Store.CARRY), 0
        elif isinstance(node, nodes.ReadHead):
            yield Kept(key.value, Store.HEAD), node.stop
        elif isinstance(node, nodes.Recall) and node.back:
            yield Kept(key.value, Store.HISTORY), node.back


def find_sizes(listings: Iterable[Tiles]) -> dict[Kept, int]:
    sizes: dict[Kept, int] = {}
    for kept, size in (demand for tiles in listings for demand in demands(tiles)):
        sizes[kept] = max(size, sizes.get(kept, 0))
    return dict(sorted(sizes.items(), key=lambda item: (item[0].value.number, item[0].kind)))


def type_of(kept: Kept, size: int) -> jax.ShapeDtypeStruct | tuple[jax.ShapeDtypeStruct, ...]:
    x = kept.value
    return x.op.carry if isinstance(x.op, Recurrence) else jax.ShapeDtypeStruct(x.sized(size), x.dtype)
