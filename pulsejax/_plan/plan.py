"""The plan: every delay and buffer size, in plain integers, and the list of tiles that a step computes."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import T, unending
from pulsejax._index.expr import INF, Expr, atoms, clip, eventually, ge, mentions, period, slope
from pulsejax._index.solve import greatest, least
from pulsejax._plan import state
from pulsejax._plan.builder import Builder
from pulsejax._plan.delays import AT_END, Delays, may_be_kept
from pulsejax._plan.empty_rows import check_rows
from pulsejax._plan.frame import UNBOUNDED, Frame, frames_per_pulse
from pulsejax._plan.ops import Argument, where
from pulsejax._plan.values import Grid, Kept, Key, Read, Span, Tile, Value, Written, ancestors

_LARGEST_POSITION = 2**31 - 2**27  # leaves room for a step's own width and look-ahead
_LONGEST_CYCLE = 2**16


class Step(NamedTuple):
    """Tiles in the order that they are computed. Keys that are not among them come from outside."""

    frame: Frame
    tiles: dict[Any, Tile]
    outputs: list[Read | None]
    checks: list[Read]


class Plan:
    def __init__(self, b: Builder, inputs: Sequence[Value], outputs: Sequence[Value], pulse: int, cached: bool) -> None:
        self.inputs, self.outputs, self.pulse, self.domain = list(inputs), list(outputs), pulse, b.domain
        self.pinned = b.pinned
        self.checks = check_rows(b, ancestors(outputs), outputs)
        self.values = ancestors([*outputs, *self.checks])
        self._check_outputs()
        self.pulse_multiple = self._pulse_multiple()
        self.delays = Delays(sorted({*self.values, *inputs}, key=lambda x: x.number), pulse, b.domain)
        self.out_delay = {x: max(self.delays.of(x), 0) for x in [*outputs, *self.checks] if x.axes}
        for output in outputs:
            if output.timed and not output.axes:
                self.delays.visit(output)
        self.longest = b.longest
        self.sizes: dict[Kept, int] = {}
        self._frame = Frame(pulse, b.domain, int(b.longest) if cached else None, self.delays.unused)
        self.lead_in = max((-(d // self.delays.rate(x)) for x, d in self.delays.delay.items() if d < 0), default=0)
        self._measuring = True
        frames = [self.frame(), self.end_frame(1), *[self.lead_in_frame()] * bool(self.lead_in)]
        steps = [self._step(frame) for frame in frames]
        self._measuring = False
        self.sizes = dict(sorted(self.sizes.items(), key=lambda item: (item[0].value.number, item[0].kind)))
        self._steps: dict[Frame, Step] = {}
        self._set_clock([(step.frame.clock, key) for step in steps for t in step.tiles.values() for key in t.inputs])

    def _check_outputs(self) -> None:
        for x in self.outputs:
            if len(x.axes) > 1:
                raise PulsifyError(
                    f"an output has {len(x.axes)} axes that grow with the input.",
                    Reason.MEMORY,
                    [x.line],
                    "Reduce over one of them, or keep a fixed band with pulsejax.diag_gather.",
                )
            if x.axes and frames_per_pulse(x.shape[x.axes[0]], 1) <= 0:
                raise PulsifyError(
                    "an output's size depends on the input's length, but does not grow with it.",
                    Reason.FUTURE,
                    [x.line],
                    "Pad it to a fixed size.",
                )

    def _pulse_multiple(self) -> int:
        streams = [x for x in self.values if may_be_kept(x) or (x.axes and x in self.outputs)]
        demands = {x: frames_per_pulse(x.shape[x.axes[0]], 1).denominator for x in streams}
        multiple = math.lcm(*demands.values())
        for value, demand in demands.items():
            if self.pulse % demand:
                origin = next(
                    x for x in ancestors([value]) if x.axes and x.shape[x.axes[0]] is value.shape[value.axes[0]]
                )
                raise BadPulse(multiple, origin if origin.data else value)
        return multiple

    def _set_clock(self, keys: Iterable[tuple[Expr, Key]]) -> None:
        """Find how far the clock may count, and whether it may then step back by a whole cycle."""
        steepest, self.cycle, absolute = self.pulse, self.domain.modulus, False
        for clock, formula in {(clock, key.formula) for clock, key in keys if isinstance(key, Grid)}:
            parts = [formula, *(arg for atom in atoms(formula) for arg in atom.args)]
            steepest = max(steepest, *(abs(dict(getattr(e, "terms", ())).get(clock.atom, 0)) for e in parts))
            late = eventually(formula, clock)
            drifts = [late, *(atom.args[0] for atom in atoms(late) if atom.kind == "ge")]
            absolute |= any(slope(e, clock) != 0 for e in drifts)
            self.cycle = math.lcm(self.cycle, period(late, clock))
        self.horizon = _LARGEST_POSITION // steepest
        if absolute or self.longest < INF or self.cycle > min(_LONGEST_CYCLE, self.horizon // 2):
            self.longest = min(self.longest, self.horizon * self.pulse)

    @functools.cached_property
    def state_shapes(self) -> dict[Kept, Any]:
        shapes: dict[Kept, Any] = {}
        for kept, size in self.sizes.items():
            x = kept.value
            frames = x.tile_shape((Span(0, size),))
            shapes[kept] = tuple(x.op.carry) if kept.kind == "carry" else jax.ShapeDtypeStruct(frames, x.dtype)
        return shapes

    def frame(self, width: int = 1) -> Frame:
        return dataclasses.replace(self._frame, width=width)

    def lead_in_frame(self) -> Frame:
        """The step before the first, which computes the frames that need no input, such as a prefix of tokens."""
        return dataclasses.replace(self._frame, width=self.lead_in, earliest=-self.lead_in)

    def end_frame(self, pulses: int) -> Frame:
        """A last step on up to `pulses` of input, wide enough to flush every stream."""
        frame = dataclasses.replace(self._frame, last=pulses * self.pulse)
        flushed = [*self.delays.delay.items(), *self.out_delay.items()]
        widths = [-(-self.tail(x, delay, frame) // self.delays.rate(x)) for x, delay in flushed]
        return dataclasses.replace(frame, width=max([pulses, *widths]))

    def tail(self, stream: Value, delay: int, frame: Frame) -> int:
        """The most frames that a stream can still owe at a last step."""
        size = frame.resolve(stream.shape[stream.axes[0]])
        return int(max(greatest(size + delay - self.delays.rate(stream) * frame.clock, frame.given), 0))

    def own_span(self, stream: Value, frame: Frame, delay: int | None = None) -> Span:
        rate = self.delays.rate(stream)
        return Span(rate * frame.clock - (self.delays.delay[stream] if delay is None else delay), rate * frame.width)

    def step(self, frame: Frame) -> Step:
        if frame not in self._steps:
            self._steps[frame] = self._step(frame)
        return self._steps[frame]

    def _step(self, frame: Frame) -> Step:
        def emitted(x: Value) -> Read | None:
            if x.axes:
                return Read(x, (self.own_span(x, frame, self.out_delay[x]),), zeroed=True)
            return None if frame.last is None else Read(x)

        outputs, checks = [emitted(x) for x in self.outputs], [read for x in self.checks if (read := emitted(x))]
        roots: list[Any] = [*filter(None, outputs), *checks]
        tiles: dict[Any, Tile] = {}
        self._collect(roots, frame, tiles)
        if frame.last is None and not self._measuring:
            self._collect([Written(kept) for kept in self.sizes], frame, tiles)
        elif frame.last is None:
            # Streams that only the end reads must still be computed, and their own history kept, at every step.
            self._collect([Read(x, (self.own_span(x, frame),)) for x in self.delays.delay], frame, tiles)
        return Step(frame, tiles, outputs, checks)

    def _collect(self, roots: Sequence[Any], frame: Frame, tiles: dict[Any, Tile]) -> None:
        stack: list[tuple[Any, Tile | None, Any]] = [(root, None, None) for root in reversed(roots)]
        while stack:
            key, tile, reader = stack.pop()
            if tile is not None:
                tiles[key] = tile
            elif key not in tiles and (tile := self._tile(key, frame, reader)) is not None:
                stack.append((key, tile, reader))
                reader = key.value if isinstance(key, Read) else reader
                stack += [(operand, None, reader) for operand in reversed(tile.inputs) if operand not in tiles]

    def _tile(self, key: Any, frame: Frame, reader: Value | None) -> Tile | None:
        """How to compute `key`; None for what a step is given: constants, inputs and state."""
        if isinstance(key, Written):
            return self._write(key.kept, frame)
        if isinstance(key, Kept):
            self._keep(key, 0)
            return None
        if isinstance(key, Grid):
            return Tile([read for _, read in key.data], lambda *_: None) if key.data else None
        value, spans, zeroed = key
        if not value.timed:
            return None
        kept = value in self.delays.delay
        at_the_end = self.delays.ready.get(value) == AT_END or (kept and mentions(eventually(spans[0].start, T), T))
        if frame.last is None and at_the_end:  # no frame of this step needs it, unless as the zeros past the end
            return Tile([], lambda: jnp.zeros(value.tile_shape(spans), value.dtype))
        if kept and spans[0] != self.own_span(value, frame):
            return self._recall(value, spans[0], frame, reader or value)
        if not zeroed:
            return None if isinstance(value.op, Argument) else value.op.tile(value, frame, spans)
        exists = frame.exists(value.shape, spans)
        if exists == 1:
            return Tile([Read(value, spans)], lambda x: x)
        free = None if kept else value.op.zeroed_tile(value, frame, spans)
        return free or Tile([Grid(exists, value.tile_shape(spans)), Read(value, spans)], lambda g, x: where(g, x, 0))

    def _keep(self, kept: Kept, size: int) -> None:
        if self._measuring:
            self.sizes[kept] = max(size, self.sizes.get(kept, 0))

    def _recall(self, stream: Value, span: Span, frame: Frame, reader: Value) -> Tile:
        own, axis = self.own_span(stream, frame), stream.axes[0]
        chunk = Read(stream, (own,), zeroed=True)
        start = unending(span.start)
        back = -least(start - own.start, frame.given)
        if back >= UNBOUNDED:
            size = greatest(start, frame.given) + span.size
            head = Kept(stream, "head")
            self._keep(head, int(size) if size < UNBOUNDED else frame.capacity(stream.shape[axis], reader))
            return Tile([Grid(start), Written(head)], state.Access(functools.partial(state.part, span.size), axis))
        history = Kept(stream, "history")
        if back > 0:
            self._keep(history, int(back))
        inputs: list[Key] = [Grid(start - own.start), chunk, *[history] * (back > 0 and history in self.sizes)]
        return Tile(inputs, state.Access(functools.partial(state.recall, span.size), axis))

    def _write(self, kept: Kept, frame: Frame) -> Tile:
        stream = kept.value
        own, axis, size = self.own_span(stream, frame), stream.axes[0], self.sizes[kept]
        if kept.kind == "carry":
            return Tile([Read(stream, (own,))], lambda results: results[-1])
        chunk = Read(stream, (own,), zeroed=True)
        if kept.kind == "history":
            latest = Grid(own.size - size)
            return Tile([latest, chunk, kept], state.Access(functools.partial(state.recall, size), axis))
        allowed = ge(int(min(self.longest, 2**40)), self.pulse * (frame.clock + frame.width))
        fits = frame.last is None and least(own.start) >= 0 and max(greatest(own.start, allowed), 0) + own.size <= size
        start = Grid(clip(own.start, -own.size, size))
        return Tile([start, chunk, kept], state.Access(functools.partial(state.capture, fits), axis))


class BadPulse(Exception):
    """The pulse is not a multiple of `multiple`, in the plan's units, as `value` is the first to show."""

    def __init__(self, multiple: int, value: Value) -> None:
        self.multiple, self.value = multiple, value
