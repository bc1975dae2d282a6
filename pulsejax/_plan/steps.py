"""List the tiles of a step, from what it must produce back to what it is given."""

import dataclasses
from collections.abc import Container, Iterable

from pulsejax._index.coords import T, unending
from pulsejax._index.expr import INF, clip, eventually, ge, mentions
from pulsejax._index.solve import greatest, least
from pulsejax._ir import nodes
from pulsejax._ir.ops import Argument, Map
from pulsejax._ir.steps import UNBOUNDED, Grid, Kept, Key, Read, Span, Store, Tick, Tile, Written, inputs_of
from pulsejax._ir.values import Value
from pulsejax._plan import tiles
from pulsejax._plan.cover import capacity
from pulsejax._plan.delays import AT_END, Delays, too_far


@dataclasses.dataclass(frozen=True)
class Tiler:
    delays: Delays
    tick: Tick
    aliases: frozenset[Value] = frozenset()  # streams whose past is read from that of their operand
    in_blocks: frozenset[Value] = frozenset()  # streams of which one block of the tick is made

    def collect(self, roots: Iterable[Key], given: Container[Key] = ()) -> dict[Key, Tile]:
        """Operands first. Without recursion: a step is thousands of tiles deep."""
        found: dict[Key, Tile] = {}
        stack: list[tuple[Key, Tile | None, Value | None]] = [(root, None, None) for root in [*roots][::-1]]
        while stack:
            key, tile, reader = stack.pop()
            if tile is not None:
                found[key] = tile
            elif key not in found and key not in given and (tile := self.tile(key, reader)) is not None:
                stack.append((key, tile, reader))
                reader = key.value if isinstance(key, Read) else reader
                stack += [(operand, None, reader) for operand in inputs_of(tile) if operand not in found][::-1]
        return found

    def own(self, stream: Value, zeroed: bool = False) -> Read:
        """The frames of a kept stream that this step makes."""
        if stream in self.in_blocks:
            start, size = self.tick.block_of(stream.shape[stream.axes[0]])
            return Read(stream, (Span(start - self.delays.delay[stream], size),), zeroed)
        return Read(stream, (self.delays.own_span(stream, self.tick),), zeroed)

    def emitted(self, x: Value) -> Read | None:
        """What a step returns of an output: frames, or at the end a value that has no time axis."""
        if x.axes:
            return Read(x, (self.delays.own_span(x, self.tick, self.delays.emitted[x]),), zeroed=True)
        return None if self.tick.last is None else Read(x)

    def watched(self, x: Value) -> Read | None:
        """The same for a check, which is read as soon as it can be."""
        return Read(x) if self.delays.ready.get(x) == 0 else self.emitted(x)

    def tile(self, key: Key, reader: Value | None) -> Tile | None:
        """How to compute `key`; None for what a step is given: constants, inputs, grids and state."""
        if isinstance(key, Written):
            return self._write(key.kept)
        if not isinstance(key, Read):
            return None
        if not key.value.timed:  # all of a constant exists
            return Tile(nodes.Select(), (Read(key.value),)) if key.zeroed else None
        (value, spans, zeroed), tick = key, self.tick
        kept = value in self.delays.delay
        from_the_end = kept and mentions(eventually(spans[0].start, T), T)
        if tick.last is None and (from_the_end or self.delays.ready.get(value) == AT_END):
            return Tile(nodes.Fill())  # no frame of this step needs it, unless as the zeros past the end
        if kept and spans != self.own(value).spans:
            if value in self.aliases and isinstance(value.op, Map):
                return Tile(value.op.node, tiles.aligned_reads(value, spans, zeroed=True))
            return self._recall(value, spans[0], reader or value)
        if not zeroed:
            return None if isinstance(value.op, Argument) else tiles.tile(value, spans, tick, self.delays)
        if (exists := tick.exists(value.shape, spans)) == 1:
            return Tile(nodes.Select(), (Read(value, spans),))
        op = value.op
        if not kept and isinstance(op, Map) and op.moves and all(len(x.axes) == len(spans) for x in value.operands):
            return Tile(op.node, tiles.aligned_reads(value, spans, zeroed=True))
        return Tile(nodes.Select(otherwise_zero=True), (Grid(exists, key.shape), Read(value, spans)))

    def _recall(self, stream: Value, span: Span, reader: Value) -> Tile:
        chunk, axis, start = self.own(stream, zeroed=True), stream.axes[0], unending(span.start)
        offset = start - chunk.spans[0].start
        back = -least(offset, self.tick.given)
        if back < UNBOUNDED:
            history = [Kept(stream, Store.HISTORY)] if back > 0 else []
            return Tile(nodes.Recall(axis, int(max(back, 0))), (Grid(offset), chunk, *history))
        stop = greatest(start, self.tick.given) + span.size
        if stop >= UNBOUNDED and back < INF and self.tick.capacity is None:
            raise too_far(reader, back, "back")
        stop = stop if stop < UNBOUNDED else capacity(self.tick, stream.shape[axis], reader)
        return Tile(nodes.ReadHead(axis, int(stop)), (Grid(start), Written(Kept(stream, Store.HEAD))))

    def _write(self, kept: Kept) -> Tile:
        stream, tick = kept.value, self.tick
        if kept.kind is Store.CARRY:
            return Tile(nodes.Pick(-1), (self.own(stream),))
        chunk, axis = self.own(stream, zeroed=True), stream.axes[0]
        if kept.kind is Store.HISTORY:
            return Tile(nodes.Shift(axis), (chunk, kept))
        (start, size), stop = chunk.spans[0], INF
        if tick.last is None and tick.capacity is not None and least(start) >= 0:
            stop = max(greatest(start, ge(tick.capacity, tick.pulse * (tick.clock + tick.width))), 0) + size
        elif tick.capacity is None:  # long after the head is full, every step is alike
            start = clip(start, -size, UNBOUNDED)
        return Tile(nodes.Capture(axis, stop), (Grid(start), chunk, kept))
