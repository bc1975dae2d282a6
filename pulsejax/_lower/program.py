"""A plan lowered for one platform: its prepared weights, and the pure functions that advance a stream."""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._index.coords import T
from pulsejax._index.expr import INF, evaluate
from pulsejax._lower import tuning
from pulsejax._lower.engine import Engine
from pulsejax._plan import meaning
from pulsejax._plan.constants import evaluate_constants
from pulsejax._plan.frame import Frame
from pulsejax._plan.ops import Argument, Index, Literal, Map
from pulsejax._plan.plan import Plan, Step
from pulsejax._plan.values import Grid, Read, Value, Written, ancestors
from pulsejax._plan.view import frame_size, window


class Flag(enum.IntFlag):
    """What only the run can show. Once set in `state.flags`, a flag stays set."""

    EMPTY_ROW = 1
    TOO_LONG = 2
    TOO_SHORT = 4
    BAD_LENGTH = 8


class State(NamedTuple):
    """One stream's history. It holds no weights, and depends neither on a step's width nor on the lowering."""

    clock: jax.Array  # pulses so far; in a model that reads no absolute position it stops growing near 2**31
    flags: jax.Array
    buffers: tuple[Any, ...]


class Program:
    def __init__(self, plan: Plan, platform: str, bulk: bool = False) -> None:
        self.plan, self.platform = plan, platform
        self._tuner = tuning.Tuner(platform, bulk)
        self._steps: dict[Frame, Step] = {}
        self.end_frame = functools.cache(plan.end_frame)
        steps = [self.lowered(frame) for frame in (plan.frame(), self.end_frame(1))]
        steps += [self.lowered(plan.lead_in_frame())] if plan.lead_in else []
        self.layouts = [self._tuner.layouts.get(kept.value) if kept.kind != "carry" else None for kept in plan.sizes]
        self._constants = self._stored_constants(steps)
        self.has_panels = self._tuner.has_panels
        self._static, self._static_tiles = self._hoisted(steps[0])

    def lowered(self, frame: Frame) -> Step:
        if frame not in self._steps:
            self._steps[frame] = self._tuner.tune(self.plan.step(frame))
        return self._steps[frame]

    def _stored_constants(self, steps: Sequence[Step]) -> list[Value]:
        """The constants that steps read, short of those that are cheaper to make again than to load."""
        roots = [read.value for step in steps for read in _constant_reads(step)]
        reached = ancestors(roots, through=_is_trivial)
        return [value for value in reached if not _is_trivial(value)]

    def _hoisted(self, step: Step) -> tuple[list[Read], dict[Any, Any]]:
        """Tiles that are the same at every step, such as the projection of a relative position table."""
        static = {}
        for key, tile in step.tiles.items():
            if isinstance(key, Read) and not key.value.data:
                inputs = (k for k in tile.inputs if not (isinstance(k, Read) and not k.value.timed))
                if all(_is_static(k, step.frame) if isinstance(k, Grid) else k in static for k in inputs):
                    static[key] = tile
        used = [k for key, tile in step.tiles.items() if key not in static for k in tile.inputs if k in static]
        worthwhile: dict[Read, None] = {}
        while used:
            key = used.pop()
            if isinstance(key.value.op, Index) or (isinstance(key.value.op, Map) and key.value.op.moves):
                used += [k for k in static[key].inputs if k in static]
            else:
                worthwhile[key] = None
        return list(worthwhile), static

    def prepare(self, arguments: Sequence[Any]) -> list[Any]:
        """Do all the work that depends on weights alone."""
        given = [x for x in self._constants if isinstance(x.op, (Argument, Literal))]
        derived = [x for x in self._constants if x not in given]
        weights = {x: jnp.asarray(array) for x, array in zip(given, evaluate_constants(given, arguments), strict=True)}
        computed: list[Any] = []
        if derived or self._static:
            sources = [
                x for x in ancestors(self._constants) if isinstance(x.op, (Argument, Literal)) and not _is_trivial(x)
            ]
            computed = self._derive(tuple(sources), tuple(derived), evaluate_constants(sources, arguments, weights))
        weights.update(zip(derived, computed, strict=False))
        return [weights[x] for x in self._constants] + computed[len(derived) :]

    @functools.cached_property
    def _derive(self) -> Any:
        def derive(sources: tuple[Value, ...], derived: tuple[Value, ...], arrays: list[Any]) -> list[Any]:
            step = self.lowered(self.plan.frame())
            known = dict(zip(sources, arrays, strict=True))
            known.update(zip(derived, evaluate_constants(derived, (), known), strict=True))
            engine = Engine(self.plan, step.frame, _with_constants(step, known), None, None, guarded=False)
            engine.run(self._static_tiles)
            return [known[x] for x in derived] + [engine[key] for key in self._static]

        # JAX would keep static arguments, and the weights in them, for ever.
        jitted = functools.cache(lambda *values: jax.jit(functools.partial(derive, *values)))
        return lambda sources, derived, arrays: jitted(sources, derived)(arrays)

    def init(self, weights: Sequence[Any]) -> State:
        plan = self.plan
        buffers = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tuple(plan.state_shapes.values()))
        state = State(jnp.zeros((), np.int32), jnp.zeros((), np.int32), buffers)
        if not plan.lead_in:
            return state
        frame = plan.lead_in_frame()
        nothing = [jnp.zeros(x.tile_shape((plan.own_span(x, frame),)), x.dtype) for x in plan.inputs]
        engine = self._run(weights, state._replace(clock=np.int32(-plan.lead_in)), nothing, frame, None, guarded=True)  # type: ignore[arg-type]
        return state._replace(buffers=tuple(engine[Written(kept)] for kept in plan.sizes))

    def step(
        self, weights: Sequence[Any], state: State, chunks: Sequence[Any], width: int = 1, guarded: bool = True
    ) -> tuple[State, list[Any]]:
        plan, frame = self.plan, self.plan.frame(width)
        engine = self._run(weights, state, chunks, frame, None, guarded)
        clock, flags = state.clock + np.int32(width), self._checked(engine, state.flags)
        if plan.longest < INF:
            most = int(plan.longest) // plan.pulse
            clock, flags = jnp.minimum(clock, most + 1), _raise(flags, Flag.TOO_LONG, clock > most)
        else:
            clock = jnp.where(clock < plan.horizon, clock, clock - -(-width // plan.cycle) * plan.cycle)
        state = State(clock, flags, tuple(engine[Written(kept)] for kept in plan.sizes))
        return state, [read and engine[read] for read in self.lowered(frame).outputs]

    def end(
        self,
        weights: Sequence[Any],
        state: State,
        chunks: Sequence[Any],
        rest: Any,
        width: int = 1,
        guarded: bool = True,
    ) -> tuple[State, list[Any]]:
        """`rest` of the chunks' frames are real, counted in the plan's units."""
        plan, frame = self.plan, self.end_frame(width)
        sizes = [plan.own_span(x, frame).size for x in plan.inputs]
        padded = [window(chunk, x.axes[0], 0, n) for x, chunk, n in zip(plan.inputs, chunks, sizes, strict=True)]
        engine = self._run(weights, state, padded, frame, rest, guarded)
        length = state.clock * plan.pulse + rest
        flags = _raise(self._checked(engine, state.flags), Flag.TOO_SHORT, length < plan.domain.shortest)
        flags = _raise(flags, Flag.TOO_LONG, length > int(min(plan.longest, 2**31 - 1)))
        fits = evaluate(plan.domain.fits(T), {T.atom: length})
        flags = _raise(flags, Flag.BAD_LENGTH, (fits == 0) | (rest < 0) | (rest > width * plan.pulse))
        results = []
        for x, read in zip(plan.outputs, self.lowered(frame).outputs, strict=True):
            y = jnp.asarray(engine[read])
            results.append(window(y, x.axes[0], 0, plan.tail(x, plan.out_delay[x], frame)) if x.axes else y)
        return state._replace(flags=flags), results

    def _run(
        self, weights: Sequence[Any], state: State, chunks: Sequence[Any], frame: Frame, rest: Any, guarded: bool
    ) -> Engine:
        plan, step = self.plan, self.lowered(frame)
        arrays = _with_constants(step, dict(zip(self._constants, weights, strict=False)))
        arrays.update(zip(self._static, weights[len(self._constants) :], strict=True) if frame == plan.frame() else ())
        arrays.update(zip(plan.sizes, state.buffers, strict=True))
        arrays.update(
            {Read(x, (plan.own_span(x, frame),)): chunk for x, chunk in zip(plan.inputs, chunks, strict=True)}
        )
        engine = Engine(plan, frame, arrays, state.clock, rest, guarded)
        engine.run(step.tiles)  # what leads up to a hoisted tile is traced too, and dropped as dead code
        return engine

    def _checked(self, engine: Engine, flags: Any) -> Any:
        checks = [engine[read].any() for read in self.lowered(engine.frame).checks]
        return _raise(flags, Flag.EMPTY_ROW, functools.reduce(jnp.logical_or, checks)) if checks else flags


def _raise(flags: Any, flag: Flag, when: Any) -> Any:
    return jnp.where(when, flags | int(flag), flags)


def _is_static(grid: Grid, frame: Frame) -> bool:
    return not grid.data and frame.is_static(grid.formula)


def _is_trivial(value: Value) -> bool:
    """A number, or a broadcast: written into the program rather than stored."""
    op = value.op
    if isinstance(op, Literal):
        return isinstance(op.array, np.ndarray) and op.array.size <= 1
    if not isinstance(op, Map) or value.dtype is None:
        return False
    spreads = op.moves and len(op.needs) == 1 and frame_size(value.shape) > frame_size(op.needs[0].value.shape)
    return spreads or not op.needs or meaning.uniform(value) is not None


def _constant_reads(step: Step) -> list[Read]:
    keys = [*(key for tile in step.tiles.values() for key in tile.inputs), *step.outputs]
    return [key for key in dict.fromkeys(keys) if isinstance(key, Read) and not key.value.timed]


def _with_constants(step: Step, stored: dict[Value, Any]) -> dict[Any, Any]:
    reads = _constant_reads(step)
    return dict(zip(reads, evaluate_constants([read.value for read in reads], (), stored), strict=True))
