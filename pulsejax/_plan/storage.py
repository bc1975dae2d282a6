"""What a stream must keep: whatever any step reads from before itself."""

from collections.abc import Collection, Iterable, Iterator

import jax

from pulsejax._ir import nodes
from pulsejax._ir.ops import Recurrence, is_made_by
from pulsejax._ir.steps import Kept, Read, Store, Tiles
from pulsejax._ir.values import Value, frame_size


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


def rearrangements(x: Value) -> list[Value]:
    """The stream whose frames `x` holds in another order, as `x.T` does, and the way from that to `x`."""
    chain = [x]
    while is_made_by(x, "transpose", "reshape", "broadcast_in_dim") and len(x.operands[0].axes) == 1:
        if frame_size(x.shape) != frame_size((x := x.operands[0]).shape):
            break
        chain.insert(0, x)
    return chain


def find_aliases(state: Collection[Kept]) -> frozenset[Value]:
    """Where several streams would keep the same frames, only the one that they are all made from does."""
    families: dict[tuple[Value, Store], list[list[Value]]] = {}
    for x, kind in state:
        chain = rearrangements(x)
        families.setdefault((chain[0], kind), []).append(chain)
    return frozenset(x for chains in families.values() if len(chains) > 1 for chain in chains for x in chain[1:])


def type_of(kept: Kept, size: int) -> jax.ShapeDtypeStruct | tuple[jax.ShapeDtypeStruct, ...]:
    x = kept.value
    return x.op.carry if isinstance(x.op, Recurrence) else jax.ShapeDtypeStruct(x.sized(size), x.dtype)
