"""When each value's frames can be computed: the least delay at which no frame waits for input or for the end."""

from collections.abc import Iterator
from typing import NamedTuple

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import T, at, inside, unending
from pulsejax._index.expr import INF, Size, both, eq, eventually, ge, lt, mentions, period, select, unbounded
from pulsejax._index.solve import greatest, possible
from pulsejax._plan.frame import UNBOUNDED, frames_per_pulse
from pulsejax._plan.ops import Argument, Choose, Index, Map
from pulsejax._plan.values import Meaning, Value
from pulsejax._plan.view import frame_size
from pulsejax._trace.sample import Domain

AT_END = INF
_PULSES = unbounded("pulses")  # how many have arrived
_MOST_PUT_OFF = 4


class Obstacle(NamedTuple):
    """Where `blocked` holds, an element is not final. `path` leads from it to the cause."""

    blocked: Size
    path: tuple[Value, ...]
    on_length: bool = False


class Delays:
    """After n pulses, a kept stream has its frames below `rate * n - delay[stream]`.

    A value with data but no time axis is known after `ready[value]` pulses. Every other value is computed afresh,
    at the positions that its reader asks for.
    """

    def __init__(self, values: list[Value], pulse: int, domain: Domain) -> None:
        self.pulse, self.domain = pulse, domain
        self.delay: dict[Value, int] = {}
        self.ready: dict[Value, float] = {}
        # A branch with a meaning is never dropped: it may be the fill that makes the rest of a tile unneeded.
        choices = ((v, k, need) for v in values if isinstance(v.op, Choose) for k, need in enumerate(v.op.needs))
        self._branches = {(v, k) for v, k, need in choices if need.value.meaning == Meaning()}
        self._put_off: dict[Value, tuple[PulsifyError, int]] = {}
        for value in values:
            if value.data and not value.axes:
                self.ready[value] = self._readiness(value)
            elif self._is_kept(value):
                self._schedule(value)

    @property
    def unused(self) -> frozenset[tuple[Value, int]]:
        return frozenset(self._branches)

    def rate(self, stream: Value) -> int:
        return int(frames_per_pulse(stream.shape[stream.axes[0]], self.pulse))

    def _is_kept(self, value: Value) -> bool:
        op = value.op
        if not (may_be_kept(value) and self.rate(value) > 0):
            return False
        if not op.moves or isinstance(op, Choose):
            return True
        grows = len(op.needs) == 1 and frame_size(value.shape) > frame_size(op.needs[0].value.shape)
        return not grows and all(need.value in self.delay for need in op.needs if need.value.axes)

    def _schedule(self, value: Value) -> None:
        try:
            self.delay[value] = self.of(value)
        except PulsifyError:
            # Its reader may want only a part that does stream, so per-frame work is left to the reader.
            error, depth = self._put_off[value]
            if not isinstance(value.op, Map) or depth > _MOST_PUT_OFF:
                raise error from None

    def _operands_decide(self, value: Value, known: dict) -> bool:
        needs = [need for need in value.op.needs if need.value.timed]
        plain = isinstance(value.op, Map) and not isinstance(value.op, Choose)
        return plain and bool(needs) and all(need.value in known for need in needs)

    def _readiness(self, value: Value) -> float:
        if value.op.final:
            return AT_END
        if self._operands_decide(value, self.ready):
            return max(self.ready.get(need.value, 0) for need in value.op.needs)
        given = both(self.domain.condition, ge(T, self.pulse * _PULSES))
        latest = max((greatest(_PULSES + 1, both(given, o.blocked)) for o in self._obstacles(value)), default=0)
        return max(latest, 0) if latest < UNBOUNDED else AT_END

    def of(self, stream: Value) -> int:
        """The least delay of a value with one time axis."""
        if stream in self.delay or isinstance(stream.op, Argument):
            return self.delay.get(stream, 0)
        if self._operands_decide(stream, self.delay):
            return max(self.delay[need.value] for need in stream.op.needs if need.value.timed)
        t, size = stream.coords[stream.axes[0]], stream.shape[stream.axes[0]]
        lead = self.rate(stream) * _PULSES - t
        given = both(self.domain.condition, ge(T, self.pulse * _PULSES))
        delay = greatest(self.rate(stream) * _PULSES - size, given)  # a step never emits a frame that may not exist
        for obstacle in self._obstacles(stream):
            blocked = both(given, lt(t, size), obstacle.blocked)
            if (delay := max(delay, greatest(lead, blocked))) >= UNBOUNDED:
                earlier = [self._put_off[x] for x in obstacle.path[1:] if x in self._put_off]
                error = earlier[-1][0] if earlier else self._refusal(obstacle, lead, blocked)
                self._put_off[stream] = error, 1 + max((depth for _, depth in earlier), default=0)
                raise error
        return int(delay)

    def visit(self, value: Value) -> None:
        """Note the branches that a position value with no time axis needs."""
        for _ in self._obstacles(value):
            pass

    def _obstacles(self, root: Value) -> Iterator[Obstacle]:
        given = both(self.domain.condition, inside(root.coords, root.shape))
        pending: list[tuple[tuple[Value, ...], tuple[Size, ...], Size]] = [((root,), root.coords, 1)]
        seen = set()
        while pending:
            path, index, when = pending.pop()
            value = path[-1]
            stored = value is not root and (value in self.delay or value in self.ready or not value.timed)
            if stored or not value.op.needs or isinstance(value.op, Index):
                yield from self._at_leaf(path, index, when, stored)
            for k, need in enumerate(() if stored else value.needs_at(index, when)):
                needed = both(when, need.when)
                if need.when == 1 or possible(given, needed):
                    self._branches.discard((value, k))
                    if (key := (need.value, need.where, needed)) not in seen:
                        seen.add(key)
                        pending.append(((*path, need.value), need.where, needed))

    def _at_leaf(
        self, path: tuple[Value, ...], index: tuple[Size, ...], when: Size, stored: bool
    ) -> Iterator[Obstacle]:
        value = path[-1]
        if value in self.delay:
            yield Obstacle(both(when, ge(index[value.axes[0]], self.rate(value) * _PULSES - self.delay[value])), path)
        elif value in self.ready:
            ready = self.ready[value]
            yield Obstacle(when if ready == AT_END else both(when, lt(_PULSES, int(ready))), path)
        # Until the end, a step takes T to be huge. That must change neither what is read nor whether it is.
        if not stored:
            index = (at(value.op.formula, value.shape, index),) if isinstance(value.op, Index) else ()
        for e in index:
            if mentions(e, T):
                yield Obstacle(both(when, 1 - eq(e, unending(e))), path, on_length=True)
        if mentions(when, T):
            yield Obstacle(select(unending(when), 1 - when, when), path, on_length=True)

    def _refusal(self, obstacle: Obstacle, lead: Size, blocked: Size) -> PulsifyError:
        path = obstacle.path
        cause = path[-1]
        if self.ready.get(cause) == AT_END:
            while isinstance(cause.op, Map):
                late = [need.value for need in cause.op.needs if self.ready.get(need.value) == AT_END]
                if not late:
                    break
                cause = late[0]
            return PulsifyError(
                f"{cause.name} is known only at the end of the stream, but an earlier frame uses it.",
                Reason.FUTURE,
                [cause.line, path[0].line],
                "Use a running statistic (jnp.cumsum, lax.cummax) or one of the first frames, pass a precomputed one\n"
                "with in_axes=None, or pad with zeros instead of wrapping around.",
            )
        lines = [x.line for x in path if not isinstance(x.op, (Map, Argument)) and x not in self.delay][:2]
        cycle = period(blocked, T)
        multiples = (m for m in range(2, min(cycle, 4096) + 1) if cycle % m == 0)
        if multiple := next((m for m in multiples if greatest(lead, both(blocked, eq(T % m, 0))) < UNBOUNDED), 0):
            return PulsifyError(
                f"what {path[0].name} reads depends on the input's length modulo {multiple}.",
                Reason.FUTURE,
                [*lines, path[0].line],
                f"Pass length_multiple={multiple}, or give the layer explicit padding instead of 'SAME'.",
            )
        if obstacle.on_length and isinstance(cause.op, Index) and mentions(eventually(cause.op.formula, T), T):
            return PulsifyError(
                f"{path[0].name} uses the input's length, which a stream learns only at its end.",
                Reason.FUTURE,
                [path[0].line, cause.line],
                "Use a constant, or a running count such as jnp.arange(1, T + 1).",
            )
        return PulsifyError(
            f"{path[0].name} reads frames that are arbitrarily far ahead.",
            Reason.FUTURE,
            [*lines, path[0].line],
            "Limit the look-ahead: mask attention before its softmax (with a fill of -1e4 or lower), clip an index\n"
            "that comes from data, and keep reversals and concatenations off the time axis.",
        )


def may_be_kept(value: Value) -> bool:
    return value.data and len(value.axes) == 1 and value.op.eager
