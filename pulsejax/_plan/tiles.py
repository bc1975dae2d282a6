"""Each operation's `tile`: how a rectangle of its elements is computed, and from which rectangles of its operands."""

import itertools
import math
from collections.abc import Sequence

from pulsejax._index.coords import at, coordinates, flat_index
from pulsejax._index.expr import Size, both, clip, ge, leaves, lt, mentions, select, within
from pulsejax._ir import nodes, ops
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.ops import KEY, IndexData
from pulsejax._ir.steps import Grid, Kept, Key, Read, Span, Spans, Store, Tick, Tile, Written
from pulsejax._ir.values import Value
from pulsejax._plan.cover import cover
from pulsejax._plan.delays import AT_END, Delays
from pulsejax._trace.run import is_hazardous


def tile(value: Value, spans: Spans, tick: Tick, delays: Delays) -> Tile:
    shape = Read(value, spans).shape
    match op := value.op:
        case ops.Index():
            formula = tick.resolve(at(op.formula, value.shape, tick.positions(value.shape, spans)))
            return Tile(nodes.Fill(), (Grid(formula, shape, _data_reads(op.data, value.axes, spans)),))
        case ops.Map(node=nodes.Call(eqn)) if is_hazardous(eqn):
            frames = value.shape if value.dtype is None else tuple(value.shape[axis] for axis in value.axes)
            real = both(tick.exists(frames, spans), is_ready(value, tick, delays))
            return Tile(op.node, (*aligned_reads(value, spans), Grid(real, tuple(span.size for span in spans))))
        case ops.Map():
            return Tile(op.node, aligned_reads(value, spans))
        case ops.Choose():
            return _choose(value, spans, tick, delays)
        case ops.View():
            return _view(op, value, spans, tick)
        case ops.Sliding():
            return _sliding(op, value, spans)
        case ops.Reduce():
            return _reduce(op, value, spans, tick)
        case ops.Scatter():
            return _scatter(op, value, spans, tick)
        case ops.Recurrence():
            exists, fresh = Grid(tick.exists(value.shape, spans), shape), Grid(ge(0, spans[0].start))
            reads = [Read(x, spans if x.axes else ()) for x in value.operands]
            return Tile(nodes.Advance(op.accumulator, op.carry), (Kept(value, Store.CARRY), exists, fresh, *reads))
        case ops.Final():
            running, *others = value.operands
            assert isinstance(running.op, ops.Recurrence)
            finish = nodes.Finish(running.op.accumulator, op.index)
            return Tile(finish, (Written(Kept(running, Store.CARRY)), *map(Read, others)))
        case ops.Elapsed():
            arrived = tick.rest if tick.last is not None else tick.pulse * tick.width
            return Tile(nodes.Fill(), (Grid(tick.pulse * tick.clock + arrived),))
    raise TypeError(f"{value} has no tile")


def is_ready(value: Value, tick: Tick, delays: Delays) -> Size:
    """Whether an edge is known in this step. Until then it is computed from zeros."""
    ready = delays.ready.get(value, 0)
    return 1 if tick.last is not None or ready == AT_END else ge(tick.clock + tick.width, int(ready))


def aligned_reads(value: Value, spans: Spans, zeroed: bool = False) -> tuple[Read, ...]:
    placed = {value.coords[axis]: span for axis, span in zip(value.axes, spans, strict=True)}
    return tuple(Read(x, tuple(placed[where[axis]] for axis in x.axes), zeroed) for x, where, _ in value.op.needs)


def _data_reads(data: IndexData, axes: Sequence[int], spans: Spans) -> tuple[tuple[Size, Read], ...]:
    return tuple((d, Read(x, tuple(spans[axes.index(axis)] for axis in x.axes))) for d, x in data)


def _choose(value: Value, spans: Spans, tick: Tick, delays: Delays) -> Tile:
    shape, xs = Read(value, spans).shape, tick.positions(value.shape, spans)
    branches = []
    for k, (need, read) in enumerate(zip(value.op.needs, aligned_reads(value, spans), strict=True)):
        when = tick.resolve(at(need.when, value.shape, xs))
        if when != 0 and (value, k) not in delays.unused:
            branches.append((Grid(when, shape), read))
    if not branches:
        return Tile(nodes.Fill())
    return Tile(nodes.Select(), (branches[-1][1], *(key for branch in branches[:-1] for key in branch)))


def _view(op: ops.View, value: Value, spans: Spans, tick: Tick) -> Tile:
    source, shape = op.source, Read(value, spans).shape
    xs, exists = tick.positions(value.shape, spans), tick.exists(value.shape, spans)
    local = [tick.resolve(at(e, value.shape, xs)) for e in op.where]
    covers = []
    for axis in source.axes:
        e, size = local[axis], source.shape[axis]
        wanted = exists if op.zeroed else both(exists, tick.resolve(within(e, 0, size)))
        covers.append(cover(tick, e, wanted, size, value))
        first, last = covers[-1][0], covers[-1][-1]
        local[axis] = e - first.start if first is last else select(lt(e, first.size), e, e - last.start + first.size)
    sizes = source.sized(*(sum(span.size for span in pieces) for pieces in covers))

    # An axis that only rides along is left alone, and the rest are indexed as one.
    us = coordinates(shape, "u")
    varying: dict[Size, set[int]] = {u: {axis} for axis, u in enumerate(us)}
    varying |= {d: {axis for axis, n in enumerate(x.shape) if n != 1} for d, x in op.data}
    uses = [set().union(*(axes for x, axes in varying.items() if mentions(e, x))) for e in local]
    carried = {
        axis: us.index(e)
        for axis, e in enumerate(local)
        if leaves(e) and e in us and sizes[axis] == shape[us.index(e)] and sum(us.index(e) in u for u in uses) == 1
    }
    moved = tuple(axis for axis, n in enumerate(sizes) if axis not in carried and n != 1)
    # Only an element that nothing needs can point outside the spans, as the verifier shows. It gets any frame.
    flat = flat_index([clip(local[axis], 0, sizes[axis] - 1) for axis in moved], [sizes[axis] for axis in moved])
    node = nodes.Gather(
        pieces=tuple(zip(source.axes, map(len, covers), strict=True)),
        carried=tuple(carried.items()),
        moved=moved,
        targets=tuple(sorted(set().union(*(uses[axis] for axis in moved)))),
    )
    reads = (Read(source, pieces, op.zeroed) for pieces in itertools.product(*covers))
    return Tile(node, (Grid(flat, shape, _data_reads(op.data, value.axes, spans)), *reads))


def _sliding(op: ops.Sliding, value: Value, spans: Spans) -> Tile:
    placed = dict(zip(value.axes, spans, strict=True))

    def window(taps: ops.Taps) -> Span:
        start, size = placed[taps.axis]
        return Span(start * taps.stride, (size - 1) * taps.stride + (taps.count - 1) * taps.dilation + 1)

    return Tile(op.node, tuple(Read(x, tuple(window(op.taps[axis]) for axis in x.axes)) for x in value.operands))


def key_spans(value: Value, spans: Spans, tick: Tick) -> list[Span]:
    """The spans of keys that some result in a reduction's tile can see."""
    op = value.op
    assert isinstance(op, ops.Reduce)
    live = tick.resolve(at(op.needs[0].when, value.shape, tick.positions(value.shape, spans)))
    return cover(tick, KEY, both(tick.exists(value.shape, spans), live), op.size, value)


def _reduce(op: ops.Reduce, value: Value, spans: Spans, tick: Tick) -> Tile:
    segments, zeroed = key_spans(value, spans, tick), op.monoid is Monoid.SUM
    inputs: list[Key] = []
    for segment in segments:
        placed = {KEY: segment} | {value.coords[axis]: span for axis, span in zip(value.axes, spans, strict=True)}
        for x, index, _ in op.needs:
            read = Read(x, tuple(placed[index[axis]] for axis in x.axes), zeroed)
            key = segment.start + coordinates(read.shape, "u")[index.index(KEY)]
            exists = 1 if zeroed else tick.resolve(within(key, 0, op.size))
            fresh = 1 if segment is segments[0] else ge(key, segments[0].size)  # the window may overlap the head
            inputs += [read, Grid(both(exists, fresh), read.shape)]
    return Tile(nodes.OverKeys(op.monoid, op.node), tuple(inputs))


def _scatter(op: ops.Scatter, value: Value, spans: Spans, tick: Tick) -> Tile:
    """The inverse of a view: a tile reads the updates that can land in it."""
    target, (updates, source, lands), shape = op.needs[0].value, op.needs[1], Read(value, spans).shape
    lands = tick.resolve(at(lands, value.shape, tick.positions(value.shape, spans)))
    given = both(tick.exists(value.shape, spans), lands)
    covers = [cover(tick, source[axis], given, updates.shape[axis], value) for axis in updates.axes]
    starts = dict(zip(value.axes, (span.start for span in spans), strict=True))
    inputs: list[Key] = [Read(target, spans)]
    sums = op.combine is nodes.Combine.ADD
    for pieces in itertools.product(*covers):
        ys, read = tick.positions(updates.shape, pieces), Read(updates, pieces, zeroed=sums)
        local = [at(e, updates.shape, ys) - starts.get(axis, 0) for axis, e in enumerate(op.where)]
        wanted = [at(op.when, updates.shape, ys), 1 if sums else tick.exists(updates.shape, pieces)]
        wanted += [within(local[axis], 0, shape[axis]) for axis in value.axes]
        for axis, (first, *_), piece in zip(updates.axes, covers, pieces, strict=True):
            wanted.append(1 if piece is first else 1 - within(ys[axis], 0, first.size))
        index = tick.resolve(select(both(*wanted), flat_index(local, shape), math.prod(shape)))
        inputs += [read, Grid(index, read.shape, _data_reads(op.data, updates.axes, pieces))]
    return Tile(nodes.Update(op.combine), tuple(inputs))
