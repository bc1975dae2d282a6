"""The plan: the result of every pass, and from it the step at any width."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pulsejax._errors import Line
from pulsejax._index.solve import greatest
from pulsejax._ir.steps import Check, Kept, Key, Read, Step, Tick, Tiles, Written
from pulsejax._ir.values import Value
from pulsejax._plan import storage
from pulsejax._plan.clock import Clock
from pulsejax._plan.controls import Controls
from pulsejax._plan.delays import Delays
from pulsejax._plan.steps import Tiler
from pulsejax._trace.domain import Domain, Limit


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """Values with their delays. That is enough to list what any step reads."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    checks: Sequence[Check]
    values: Sequence[Value]  # operands first
    delays: Delays
    capacity: int | None  # the most of T that a cache may hold
    aliases: frozenset[Value]  # streams that share their operand's buffers

    @property
    def pulse(self) -> int:
        return self.delays.pulse

    @property
    def domain(self) -> Domain:
        return self.delays.domain

    @functools.cached_property
    def lead_in(self) -> int:
        """The pulses' worth of frames that need no input, such as a prefix of tokens."""
        return max((-(d // self.delays.rate(x)) for x, d in self.delays.delay.items() if d < 0), default=0)

    def tick(self, width: int = 1) -> Tick:
        return Tick(self.pulse, self.domain, self.capacity, width)

    def lead_in_tick(self) -> Tick:
        """The step before the first."""
        return dataclasses.replace(self.tick(self.lead_in), earliest=-self.lead_in)

    def end_tick(self, pulses: int = 1) -> Tick:
        """A last step on up to `pulses` of input, wide enough to flush every stream."""
        tick = dataclasses.replace(self.tick(), last=pulses * self.pulse)
        flushed = [*self.delays.delay.items(), *self.delays.emitted.items()]
        widths = [-(-self.tail(x, delay, tick) // self.delays.rate(x)) for x, delay in flushed]
        return dataclasses.replace(tick, width=max([pulses, *widths]))

    @functools.cached_property
    def ticks(self) -> list[Tick]:
        """One of each kind."""
        return [self.tick(), self.end_tick(), *([self.lead_in_tick()] if self.lead_in else [])]

    def tail(self, stream: Value, delay: int, tick: Tick) -> int:
        """The most frames that a stream can still owe at a last step."""
        size = tick.resolve(stream.shape[stream.axes[0]])
        return int(max(greatest(size + delay - self.delays.rate(stream) * tick.clock, tick.given), 0))

    def tiler(self, tick: Tick) -> Tiler:
        return Tiler(self.delays, tick, self.aliases)

    def listed(self, tiler: Tiler, others: Sequence[Key]) -> Step:
        outputs = tuple(map(tiler.emitted, self.outputs))
        checks = tuple((read, flag) for x, flag in self.checks if (read := tiler.watched(x)))
        roots = [*filter(None, outputs), *(read for read, _ in checks), *others]
        return Step(tiler.tick, tiler.collect(roots), outputs, checks)

    def everything(self, tick: Tick) -> Tiles:
        """A step that makes every kept stream: one that only the end reads needs its past all the same."""
        tiler = self.tiler(tick)
        return self.listed(tiler, [tiler.own(x) for x in self.delays.delay if tick.last is None]).tiles


@dataclasses.dataclass(frozen=True, eq=False)
class Plan(Schedule):
    sizes: Mapping[Kept, int]  # in frames
    clock: Clock
    longest: float
    limit: Limit | None  # why, unless it is the user's own max_length
    pulse_multiple: int  # every multiple of this would work as the pulse
    pinned: Mapping[int, np.ndarray]  # the arguments whose values it was derived from
    controls: Controls
    refused_gradients: Mapping[Value, Line | None]  # arguments and literals, and the call that is the cause

    @functools.cached_property
    def state_shapes(self) -> dict[Kept, Any]:
        return {kept: storage.type_of(kept, size) for kept, size in self.sizes.items()}

    def own(self, stream: Value, tick: Tick) -> Read:
        return self.tiler(tick).own(stream)

    def step(self, tick: Tick) -> Step:
        if tick not in self._steps:
            written = [Written(kept) for kept in self.sizes if tick.last is None]
            self._steps[tick] = self.listed(self.tiler(tick), written)
        return self._steps[tick]

    @functools.cached_property
    def _steps(self) -> dict[Tick, Step]:
        return {}
