"""Make the cost of attention follow the keys that count.

A plain step computes one tile of scores: all its queries by all the keys that any of them may see. That is too much
in two cases. Under `max_length` it spans the whole cache, however little of that is filled; and at a pulse far above
the window, most of it lies outside the mask. In both, the reductions that share a tile of scores are listed again by
the planner's own `tile`, for a smaller cache or a block of queries, and become the body of one node.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from pulsejax._index.expr import combine, ge
from pulsejax._ir import nodes
from pulsejax._ir.nested import Body, ByBlocks, ByFill
from pulsejax._ir.steps import Blocks, Grid, Key, Read, Span, Step, Temporary, Tick, Tile, Tiles, Written, inputs_of
from pulsejax._plan.plan import Plan
from pulsejax._plan.steps import Tiler
from pulsejax._plan.tiles import key_spans

_SMALLEST_FILL, _FILL_RATIO = 128, 4  # each size of cache is one more body to compile
_SMALLEST_BLOCK, _FEWEST_BLOCKS = 32, 4


def nest_attention(plan: Plan, step: Step) -> Step:
    tiles, replaced = step.tiles, dict[Key, Tile]()
    position = {key: k for k, key in enumerate(tiles)}
    for reductions in _sharing_scores(tiles):
        keys = [key_spans(read.value, read.spans, step.tick)[-1] for read in reductions]
        levels, blocks = _levels(step.tick, keys), _blocks(plan, step.tick, reductions, keys)
        if not (levels or blocks) or (members := _members(tiles, reductions, position)) is None:
            continue
        tile = _by_fill(plan, step, members, levels) if levels else blocks and _by_blocks(plan, step, members, *blocks)
        if tile:
            bundle = Temporary(())
            replaced |= {bundle: tile} | {read: Tile(nodes.Pick(k), (bundle,)) for k, read in enumerate(members)}
    if not replaced:
        return step
    roots: list[Key] = [read for read in step.outputs if read]
    roots += [read for read, _ in step.checks] + [key for key in tiles if isinstance(key, Written)]
    return step._replace(tiles=_in_order({**tiles, **replaced}, roots))


def _is_band(key: Key) -> bool:
    return isinstance(key, Read) and len(key.spans) > 1


def _sharing_scores(tiles: Tiles) -> list[list[Read]]:
    """The reductions over keys that make a stream, grouped by the tiles of scores that they share."""
    scores: dict[Key, frozenset[Key]] = {}  # for each band, those with data that it is made from, and itself
    groups: list[tuple[set[Key], list[Read]]] = []
    for key, tile in tiles.items():
        read = frozenset().union(*(scores.get(k, ()) for k in inputs_of(tile)))
        if isinstance(key, Read) and _is_band(key):
            scores[key] = read | {key} if key.value.data else read
        elif isinstance(key, Read) and isinstance(tile.node, nodes.OverKeys) and key.spans and key.value.data:
            joined = [group for group in groups if not read.isdisjoint(group[0])]
            groups = [group for group in groups if read.isdisjoint(group[0])]
            groups.append((set(read).union(*(g[0] for g in joined)), [*(r for g in joined for r in g[1]), key]))
    return [reductions for _, reductions in groups]


def _members(tiles: Tiles, reductions: Sequence[Read], position: dict[Key, int]) -> list[Read] | None:
    """The reductions, and the streams on the way from one to another. None if that way leads through state."""
    span = list(tiles)[min(map(position.__getitem__, reductions)) : max(map(position.__getitem__, reductions)) + 1]
    after: set[Key] = set(reductions)
    for key in span:
        after |= set() if after.isdisjoint(inputs_of(tiles[key])) else {key}
    between: set[Key] = set(reductions)
    for key in reversed(span):
        between |= after.intersection(inputs_of(tiles[key])) if key in between else set()
    if any(isinstance(tiles[key].node, (nodes.Buffer, nodes.Advance)) for key in between):
        return None
    members = [key for key in span if key in between and isinstance(key, Read) and not _is_band(key)]
    is_own = all(key in reductions or not isinstance(tiles[key].node, nodes.OverKeys) for key in members)
    return members if is_own and all(key.spans and key.value.dtype is not None for key in members) else None


def _body(tiler: Tiler, tiles: Tiles, members: Sequence[Read], results: Sequence[Read]) -> Body:
    """Bands are made anew in every body, so that the plain step's own become dead."""
    outside = {key for key in tiles if not _is_band(key) and not _spans_a_cache(key)} - set(members)
    return Body(tiler.tick, tiler.collect(results, given=outside), tuple(results))


def _spans_a_cache(key: Key) -> bool:
    return isinstance(key, Read) and any(span.start == 0 and span.size > _SMALLEST_FILL for span in key.spans)


def _holding(node: ByFill | ByBlocks, *first: Key) -> Tile:
    used = (k for body in node.bodies for t in body.tiles.values() for k in inputs_of(t) if k not in body.tiles)
    return Tile(node, (*first, *dict.fromkeys(key for key in used if not isinstance(key, Grid))))


def _levels(tick: Tick, keys: Sequence[Span]) -> list[int]:
    """The bounds on T for which a cache gets a body. The end runs once, so it reads the whole cache."""
    if tick.capacity is None or tick.last is not None or tick.earliest or any(span.start != 0 for span in keys):
        return []
    frames, levels = _SMALLEST_FILL, []
    while 2 * frames <= (most := max(span.size for span in keys)):
        levels.append(math.ceil(frames * tick.capacity / most))
        frames *= _FILL_RATIO
    levels = [level for level in levels if level >= max(tick.domain.shortest, tick.pulse * tick.width)]
    return [*levels, tick.capacity] if levels else []


def _by_fill(plan: Plan, step: Step, members: Sequence[Read], levels: Sequence[int]) -> Tile:
    """A step that ends by length L makes the frames that it would make under `max_length=L`."""
    tick = step.tick
    tilers = [plan.tiler(dataclasses.replace(tick, capacity=level)) for level in levels]
    level = combine([(ge(tick.pulse * (tick.clock + tick.width), level + 1), 1) for level in levels[:-1]])
    return _holding(ByFill(tuple(_body(tiler, step.tiles, members, members) for tiler in tilers)), Grid(level))


def _blocks(
    plan: Plan, tick: Tick, reductions: Sequence[Read], keys: Sequence[Span]
) -> tuple[Blocks, list[int]] | None:
    """Blocks about as long as the window, in parts of a pulse that give every stream whole frames."""
    if any(isinstance(span.start, int) for span in keys) or any(x.value not in plan.delays.delay for x in reductions):
        return None
    length = tick.pulse * tick.width
    wishes = []
    for read, span in zip(reductions, keys, strict=True):
        per_query, per_key = length / read.spans[0].size, tick.pulse / float(tick.rate(read.value.op.size))  # type: ignore[attr-defined]
        wishes.append(max(span.size * per_key - length, _SMALLEST_BLOCK * per_query, plan.pulse_multiple))
    if length < _FEWEST_BLOCKS * (wish := max(wishes)):
        return None
    part = max(d for d in _divisors(tick.pulse) if d % plan.pulse_multiple == 0 and d <= wish)
    size, total = round(wish / part), length // part
    offsets = [min(start, total - size) for start in range(0, total, size)]
    return Blocks(tick.pulse // part, size, offsets[-1]), offsets


def _divisors(n: int) -> Iterator[int]:
    return (e for d in range(1, math.isqrt(n) + 1) if n % d == 0 for e in (d, n // d))


def _by_blocks(plan: Plan, step: Step, members: Sequence[Read], blocks: Blocks, offsets: Sequence[int]) -> Tile | None:
    tick, streams = dataclasses.replace(step.tick, blocks=blocks), frozenset(read.value for read in members)
    tiler = dataclasses.replace(plan.tiler(tick), in_blocks=streams)
    results = []
    for read in members:  # each must be the frames of this step, give or take a shift
        whole, own = plan.delays.own_span(read.value, step.tick, 0), tick.block_of(read.value.shape[read.value.axes[0]])
        if read.spans[0].size != whole.size or not isinstance(shift := read.spans[0].start - whole.start, int):
            return None
        results.append(read._replace(spans=(Span(own.start + shift, own.size),)))
    body = _body(tiler, step.tiles, members, results)
    recalls = (key for key, tile in body.tiles.items() if isinstance(tile.node, nodes.Buffer))
    if any(isinstance(key, Read) and key.value in streams for key in recalls):
        return None  # a block needs rows of another
    return _holding(ByBlocks((body,), tuple(offsets)))


def _in_order(tiles: Tiles, roots: Sequence[Key]) -> dict[Key, Tile]:
    """The tiles that `roots` need, operands first."""
    found: dict[Key, Tile] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        key, is_ready = stack.pop()
        if is_ready:
            found[key] = tiles[key]
        elif key in tiles and key not in found:
            stack += [(key, True), *((operand, False) for operand in [*inputs_of(tiles[key])][::-1])]
    return found
