"""When each value's frames can be computed: the least delay at which no frame waits for input or for the end."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import Shape, T, at, inside, unending
from pulsejax._index.expr import INF, Size, both, eq, eventually, ge, lt, mentions, period, select, unbounded
from pulsejax._index.solve import greatest, possible
from pulsejax._ir.ops import Argument, Choose, Elapsed, Final, Index, Map, Reduce, Scatter, View, is_skew
from pulsejax._ir.steps import UNBOUNDED, Span, Tick, frames_per_pulse
from pulsejax._ir.values import Op, Value, frame_size
from pulsejax._trace.domain import Domain

AT_END = INF
PULSES = unbounded("pulses")  # how many have arrived
_MOST_PUT_OFF = 4


class Obstacle(NamedTuple):
    """Where `blocked` holds, an element is not final. `path` leads from it to the cause."""

    blocked: Size
    path: tuple[Value, ...]
    on_length: bool = False
    branches: tuple[tuple[Value, int], ...] = ()  # those of a Choose that the path takes


@dataclasses.dataclass(frozen=True)
class Delays:
    """After n pulses, a kept stream has its frames below `rate * n - delay[stream]`.

    A value with data but no time axis is known after `ready[value]` pulses. Every other value is computed afresh,
    at the positions that its reader asks for.
    """

    pulse: int
    domain: Domain
    delay: Mapping[Value, int]
    ready: Mapping[Value, float]
    emitted: Mapping[Value, int] = dataclasses.field(default_factory=dict)  # the delay of each output and check
    unused: frozenset[tuple[Value, int]] = frozenset()  # branches of a Choose that no output needs

    def rate(self, stream: Value) -> int:
        return int(frames_per_pulse(stream.shape[stream.axes[0]], self.pulse))

    def own_span(self, stream: Value, tick: Tick, delay: int | None = None) -> Span:
        """The frames of a stream that a step makes."""
        rate = int(tick.rate(stream.shape[stream.axes[0]]))
        return Span(rate * tick.clock - (self.delay[stream] if delay is None else delay), rate * tick.width)

    @property
    def given(self) -> Size:
        return both(self.domain.condition, ge(T, self.pulse * PULSES))

    def blocked_leads(self, stream: Value) -> Iterator[tuple[float, Obstacle]]:
        """For each obstacle, the most that a frame which it blocks can lead the input by."""
        lead, blocked = self.lead(stream), both(self.given, inside(stream.coords, stream.shape))
        return ((greatest(lead, both(blocked, o.blocked)), o) for o in self.obstacles(stream))

    def lead(self, stream: Value) -> Size:
        return self.rate(stream) * PULSES - stream.coords[stream.axes[0]]

    def obstacles(self, root: Value) -> Iterator[Obstacle]:
        """Compose `needs` down to stored values."""
        given = both(self.domain.condition, inside(root.coords, root.shape))
        pending: list[tuple[Obstacle, Shape]] = [(Obstacle(1, (root,)), root.coords)]
        seen = set()
        while pending:
            way, index = pending.pop()
            value, when = way.path[-1], way.blocked
            stored = value is not root and (value in self.delay or value in self.ready or not value.timed)
            if stored or not value.op.needs or isinstance(value.op, Index):
                yield from self._at_leaf(way, index, stored)
            for k, need in enumerate(() if stored else value.needs_at(index, when)):
                needed = both(when, need.when)
                if need.when != 1 and not possible(given, needed):
                    continue
                if isinstance(value.op, Choose):
                    yield Obstacle(0, way.path, branches=((value, k),))
                if (key := (need.value, need.where, needed)) not in seen:
                    seen.add(key)
                    pending.append((Obstacle(needed, (*way.path, need.value)), need.where))

    def _at_leaf(self, way: Obstacle, index: Shape, stored: bool) -> Iterator[Obstacle]:
        when, path = way.blocked, way.path
        value = path[-1]
        if value in self.delay:
            yield Obstacle(both(when, ge(index[value.axes[0]], self.rate(value) * PULSES - self.delay[value])), path)
        elif value in self.ready:
            ready = self.ready[value]
            yield Obstacle(when if ready == AT_END else both(when, lt(PULSES, int(ready))), path)
        # Until the end, a step takes T to be huge. That must change neither what is read nor whether it is.
        if not stored:
            index = (at(value.op.formula, value.shape, index),) if isinstance(value.op, Index) else ()
        for e in index:
            if mentions(e, T):
                yield Obstacle(both(when, 1 - eq(e, unending(e))), path, on_length=True)
        if mentions(when, T):
            yield Obstacle(select(unending(when), 1 - when, when), path, on_length=True)


def may_be_kept(value: Value) -> bool:
    return value.data and len(value.axes) == 1 and value.op.eager


def follows_operands(value: Value, known: Mapping[Value, float]) -> bool:
    """Whether each frame needs only the same frame of values that are `known`."""
    timed = [x for x in value.operands if x.timed]
    return isinstance(value.op, Map) and bool(timed) and all(x in known for x in timed)


def find_delays(values: Sequence[Value], roots: Sequence[Value], pulse: int, domain: Domain) -> Delays:
    """`values` has operands first. `roots` are what a step returns."""
    search = _Search(pulse, domain)
    for value in values:
        search.visit(value)
    emitted = {x: max(search.least_delay(x), 0) for x in roots if x.axes}
    for x in roots:
        if x.timed and not x.axes:
            search.taken.update(branch for o in search.found.obstacles(x) for branch in o.branches)
    # A branch with facts is never dropped: it may be the fill that makes the rest of a tile unneeded.
    choices = [v for v in values if isinstance(v.op, Choose)]
    plain = {(v, k) for v in choices for k, x in enumerate(v.operands) if x.facts.is_empty}
    return dataclasses.replace(search.found, emitted=emitted, unused=frozenset(plain - search.taken))


class _Search:
    def __init__(self, pulse: int, domain: Domain) -> None:
        self._delay: dict[Value, int] = {}
        self._ready: dict[Value, float] = {}
        self._put_off: dict[Value, tuple[PulsifyError, int]] = {}
        self.found = Delays(pulse, domain, self._delay, self._ready)
        self.taken: set[tuple[Value, int]] = set()

    def visit(self, value: Value) -> None:
        if value.data and not value.axes:
            self._ready[value] = self._readiness(value)
        elif self._is_kept(value):
            try:
                self._delay[value] = self.least_delay(value)
            except PulsifyError:
                # Its reader may want only a part that does stream, so per-frame work is left to the reader.
                error, depth = self._put_off[value]
                if not isinstance(value.op, (Map, Choose)) or depth > _MOST_PUT_OFF:
                    raise error from None

    def _is_kept(self, value: Value) -> bool:
        if not (may_be_kept(value) and self.found.rate(value) > 0):
            return False
        if not value.op.moves or isinstance(value.op, Choose):
            return True
        operands = value.operands
        grows = len(operands) == 1 and frame_size(value.shape) > frame_size(operands[0].shape)
        return not grows and all(x in self._delay for x in operands if x.axes)

    def _readiness(self, value: Value) -> float:
        if isinstance(value.op, (Final, Elapsed)):
            return AT_END if value.late else 0
        if follows_operands(value, self._ready):
            return max(self._ready.get(x, 0) for x in value.operands)
        obstacles = list(self.found.obstacles(value))
        self.taken.update(branch for o in obstacles for branch in o.branches)
        latest = max((greatest(PULSES + 1, both(self.found.given, o.blocked)) for o in obstacles), default=0)
        return max(latest, 0) if latest < UNBOUNDED else AT_END

    def least_delay(self, stream: Value) -> int:
        found = self.found
        if stream in self._delay or isinstance(stream.op, Argument):
            return self._delay.get(stream, 0)
        if follows_operands(stream, self._delay):
            return max(self._delay[x] for x in stream.operands if x.timed)
        # A step never emits a frame that may not exist.
        delay = greatest(found.rate(stream) * PULSES - stream.shape[stream.axes[0]], found.given)
        for lead, obstacle in found.blocked_leads(stream):
            self.taken.update(obstacle.branches)
            if lead >= UNBOUNDED or delay >= UNBOUNDED:
                earlier = [self._put_off[x] for x in obstacle.path[1:] if x in self._put_off]
                error = earlier[-1][0] if earlier else _refusal(found, obstacle, max(lead, delay))
                self._put_off[stream] = error, 1 + max((depth for _, depth in earlier), default=0)
                raise error
            delay = max(delay, lead)
        return int(delay)


def too_far(reader: Value, frames: float, direction: str) -> PulsifyError:
    return PulsifyError(
        f"{reader.name} reads {int(frames):,} frames {direction}, and the limit is {UNBOUNDED:,}.",
        lines=[reader.line],
        advice="Shorten the delay, or put several samples in a frame.",
    )


def _refusal(delays: Delays, obstacle: Obstacle, frames: float) -> PulsifyError:
    path = obstacle.path
    reader, cause = path[0], path[-1]
    name = "diag_gather" if is_skew(reader) else reader.name
    if delays.ready.get(cause) == AT_END:
        while isinstance(cause.op, (Map, Choose)):
            late = [x for x in cause.operands if delays.ready.get(x) == AT_END]
            if not late:
                break
            cause = late[0]
        return PulsifyError(
            f"{cause.name} is known only at the end of the stream, but an earlier frame uses it.",
            Reason.FUTURE,
            [cause.line, reader.line],
            "Use a running statistic (jnp.cumsum, lax.cummax) or one of the first frames, or pass a precomputed one\n"
            "with in_axes=None."
            if cause.late
            else "Use the first frames or a constant instead of the last: pad with zeros instead of wrapping around.",
        )
    if frames < 2**30 and not obstacle.on_length:  # data that may fill an int32 reaches further
        return too_far(reader, frames, "ahead")
    lines = [x.line for x in path if not isinstance(x.op, (Map, Choose, Argument)) and x not in delays.delay][:2]
    blocked, lead = both(delays.given, inside(reader.coords, reader.shape), obstacle.blocked), delays.lead(reader)
    cycle = period(blocked, T)
    multiples = (m for m in range(2, min(cycle, 4096) + 1) if cycle % m == 0)
    if multiple := next((m for m in multiples if greatest(lead, both(blocked, eq(T % m, 0))) < UNBOUNDED), 0):
        return PulsifyError(
            f"what {name} reads depends on the input's length modulo {multiple}.",
            Reason.FUTURE,
            [*lines, reader.line],
            f"Pass length_multiple={multiple}, or give the layer explicit padding instead of 'SAME'.",
        )
    if obstacle.on_length and isinstance(cause.op, Index) and mentions(eventually(cause.op.formula, T), T):
        return PulsifyError(
            f"{name} uses the input's length, which a stream learns only at its end.",
            Reason.FUTURE,
            [reader.line, cause.line],
            "Use a constant, or a running count such as jnp.arange(1, T + 1). To resample, index by integers\n"
            "at a fixed ratio: x[jnp.arange(n) * p // q].",
        )
    problem, advice = _why_far_ahead([x.op for x in path if x is reader or x not in delays.delay])
    return PulsifyError(f"{name} {problem}", Reason.FUTURE, [*lines, reader.line], advice)


def _why_far_ahead(path: Sequence[Op]) -> tuple[str, str]:
    if any(isinstance(op, Scatter) and op.data for op in path):
        return (
            "moves frames to places that the data decides, however far from where they were.",
            "To keep only some frames, as a CTC decoder does, return pulsejax.compress(mask, x).\n"
            "Otherwise clip each frame's distance from its own position.",
        )
    if any(isinstance(op, View) and op.data for op in path):
        return (
            "reads frames at an index from the data, and nothing shows how far ahead that can be.",
            "To bound it, clip an index that comes from data, or its distance from the frame's own position t:\n"
            "x[jnp.maximum(t - jnp.clip(delay, 0, most), 0)].",
        )
    if any(isinstance(op, Reduce) for op in path):
        return (
            "reads keys that are arbitrarily far ahead.",
            "Limit the look-ahead: mask attention before its softmax (with a fill of -1e4 or lower).",
        )
    return (
        "reads frames that are arbitrarily far ahead.",
        "Keep reversals and concatenations off the time axis, put time first among axes that are merged, and\n"
        "combine only streams of one rate.",
    )
