"""Check a plan against what its operations need. A failure is a bug in pulsejax, never in the user's function.

Steps read zeros where no buffer holds a frame, clip indices, and take T as 0 while it is unknown. All that is for
elements that nothing needs. These checks show that no other element meets it.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NoReturn

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import T
from pulsejax._index.expr import Size, both, bounds, either, eventually, ge, mentions, slope, within
from pulsejax._index.solve import greatest, least, possible
from pulsejax._ir import nodes, ops
from pulsejax._ir.steps import Grid, Key, Read, Span, Tick, Tile, Tiles, inputs_of
from pulsejax._ir.values import Need, Value
from pulsejax._plan import clock, storage
from pulsejax._plan.delays import follows_operands
from pulsejax._plan.plan import Plan
from pulsejax._plan.tiles import aligned_reads

# Nodes that use every element of their inputs, so that none of those may wait for the end.
_UNCONDITIONAL = (nodes.Contract, nodes.Convolution, nodes.Fold, nodes.Advance, nodes.Pick)


def verify(plan: Plan) -> None:
    """Steps of other widths are checked when they are first asked for."""
    _check_delays(plan)
    for tick in plan.ticks:
        verify_tiles(plan, tick, plan.step(tick).tiles)


def verify_tiles(plan: Plan, tick: Tick, tiles: Tiles) -> None:
    for key, tile in tiles.items():
        if isinstance(key, Read) and _is_own(key, tile):
            _check_cover(plan, tick, key, tile)
    for value, problem in excesses(plan, tick, tiles):
        _fail(value, problem)
    if tick.last is None:
        _check_length_is_unused(plan, tiles)


def excesses(plan: Plan, tick: Tick, tiles: Tiles) -> Iterator[tuple[Value | None, str]]:
    """Where the tiles go beyond the plan's state or clock."""
    for kept, size in storage.demands(tiles):
        if size > plan.sizes.get(kept, -1):
            yield kept.value, f"a step of {tick.width} pulses reads more of a {kept.kind} than is kept"
    most = min(plan.clock.horizon, plan.longest // plan.pulse + 1)
    if not all(clock.fits_int32(formula, tick.clock, most) for formula in set(clock.formulas(tiles))):
        yield None, "an index can overflow int32"


def _fail(value: Value | None, problem: str) -> NoReturn:
    raise PulsifyError(
        f"{problem}, at {value.name}." if value else f"{problem}.",
        Reason.BUG,
        [value.line if value else None],
        "Your function is not at fault. Please report it; another pulse or another spelling may avoid it.",
    )


def _check_delays(plan: Plan) -> None:
    """No frame that a step makes waits for input, or for the length."""
    delays = plan.delays
    for stream, delay in {**delays.emitted, **delays.delay}.items():
        if follows_operands(stream, delays.delay):
            needed: float = max(delays.delay[x] for x in stream.operands if x.timed)
        else:
            leads = () if isinstance(stream.op, ops.Argument) else delays.blocked_leads(stream)
            needed = max((lead for lead, _ in leads), default=delay)
        if min(delay, delays.emitted.get(stream, delay)) < needed:
            _fail(stream, "a frame is computed before what it needs is known")


def _is_own(key: Read, tile: Tile) -> bool:
    """Whether it is the value's operation, rather than a recall, a masking, or zeros for the time being."""
    is_masking = any(isinstance(k, Read) and k.value is key.value for k in tile.inputs)
    is_put_off = not tile.inputs and not isinstance(key.value.op, ops.Choose)
    return not (is_masking or is_put_off or isinstance(key.value.op, ops.Final) or isinstance(tile.node, nodes.Buffer))


def _check_cover(plan: Plan, tick: Tick, key: Read, tile: Tile) -> None:
    value, reads = key.value, [k for k in inputs_of(tile) if isinstance(k, Read)]
    if isinstance(value.op, ops.Map):
        if [read[:2] for read in reads] != [read[:2] for read in aligned_reads(value, key.spans)]:
            _fail(value, "a tile does not read the frames that it needs")
        return
    given = both(tick.given, tick.exists(value.shape, key.spans))
    if tick.capacity is not None:
        arrived = tick.pulse * (tick.clock + tick.width) if tick.last is None else tick.resolve(T)
        given = both(given, ge(tick.capacity, arrived))
    for k, need in enumerate(value.needs_at(tick.positions(value.shape, key.spans))):
        if (value, k) not in plan.delays.unused and not _is_covered(tick, need, reads, given):
            _fail(value, "a tile does not read the frames that it needs")


def _is_covered(tick: Tick, need: Need, reads: Iterable[Read], given: Size) -> bool:
    x, offered = need.value, [read.spans for read in reads if read.value is need.value]
    places = [tick.resolve(need.where[axis]) for axis in x.axes]
    exists = (tick.resolve(within(e, 0, x.shape[axis])) for e, axis in zip(places, x.axes, strict=True))
    given = both(given, tick.resolve(need.when), *exists)
    if not offered:
        return not possible(given)
    return all(
        mentions(e, T) or _holds(e, tuple(dict.fromkeys(spans[k] for spans in offered)), given)
        for k, e in enumerate(places)
    )


@functools.lru_cache(maxsize=16384)
def _holds(e: Size, spans: tuple[Span, ...], given: Size) -> bool:
    for start, size in spans:
        if bounds(e - start)[0] >= 0 and bounds(e - start)[1] < size:
            return True
    if any(least(e - start, given) >= 0 and greatest(e - start, given) < size for start, size in spans):
        return True
    return not possible(given, 1 - either(*(within(e - start, 0, size) for start, size in spans)))


def _check_length_is_unused(plan: Plan, tiles: Tiles) -> None:
    """T may be left in a tile only where a condition can leave it unneeded, and where `needs` knows of it."""
    waiting: set[Key] = set()
    for key, tile in tiles.items():
        if not isinstance(key, Read):
            continue
        op = key.value.op
        has_length = any(isinstance(grid, Grid) and mentions(grid.formula, T) for grid in tile.inputs)
        if has_length and isinstance(op, (ops.View, ops.Scatter)) and _is_own(key, tile):
            if not any(_moves_with_the_length(need) for need in op.needs):
                _fail(key.value, "an index depends on the length, which its needs do not show")
        is_plain = isinstance(tile.node, nodes.Primitive) and not op.moves and not ops.is_made_by(key.value, "select_n")
        if (has_length and isinstance(op, ops.Index)) or (
            (is_plain or isinstance(tile.node, _UNCONDITIONAL)) and not waiting.isdisjoint(tile.inputs)
        ):
            waiting.add(key)
    for key in waiting:
        if isinstance(key, Read) and key.value in plan.delays.delay and _always_waits(key, tiles, waiting):
            _fail(key.value, "a frame is computed from the length before the end")


def _always_waits(key: Read, tiles: Tiles, waiting: set[Key]) -> bool:
    """A formula may hold T under a condition of its own, which the delay has then dealt with."""
    tile = tiles[key]
    if isinstance(key.value.op, ops.Index):
        return any(isinstance(grid, Grid) and bool(slope(grid.formula, T)) for grid in tile.inputs)
    return any(isinstance(k, Read) and k in waiting and _always_waits(k, tiles, waiting) for k in tile.inputs)


def _moves_with_the_length(need: Need) -> bool:
    return any(mentions(eventually(e, T), T) for e in (*need.where, need.when))
