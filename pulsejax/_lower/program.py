"""A plan lowered for one platform: its prepared weights, and the pure functions that advance a stream."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._define.arrays import Array, window
from pulsejax._define.constants import evaluate_constants
from pulsejax._define.watching import refusing_gradient
from pulsejax._index.coords import T
from pulsejax._index.expr import INF, evaluate, leaves
from pulsejax._ir.nested import rewritten
from pulsejax._ir.ops import Argument, Literal
from pulsejax._ir.steps import Flag, Kept, Key, Read, Step, Store, Tick, Written
from pulsejax._ir.values import Value, ancestors
from pulsejax._lower import hoisting
from pulsejax._lower.attention import nest_attention
from pulsejax._lower.onnx.cells import with_whole_cells
from pulsejax._lower.rings import MOST_PULSES, choose_rings, with_rings
from pulsejax._lower.xla import filters, forms, tuning
from pulsejax._lower.xla.evaluate import Evaluator
from pulsejax._plan.controls import following
from pulsejax._plan.plan import Plan
from pulsejax._plan.verify import verify_tiles

_LONG_HISTORY = (2**14, 16)  # a shorter one costs XLA less to shift than to index


class State(NamedTuple):
    """One stream's history and controls. It depends neither on a step's width nor on the lowering."""

    clock: jax.Array  # pulses so far; in a model that reads no absolute position it stops growing near 2**31
    flags: jax.Array
    buffers: tuple[Any, ...]
    controls: tuple[Any, ...] = ()
    derived: tuple[Any, ...] = ()  # from the controls and the weights


class Program:
    """A platform that XLA is not tuned for gets the plan's own nodes."""

    def __init__(
        self,
        plan: Plan,
        platform: str,
        bulk: bool = False,
        long_history: tuple[int, int] = _LONG_HISTORY,
        most_pulses: int = MOST_PULSES,
    ) -> None:
        """A history of at least `long_history`, in bytes and in pulses, is a ring in the physical state.

        A step over rings takes up to `most_pulses`.
        """
        self.plan, self.platform = plan, platform
        self._tuning = tuning.decide(plan.step(plan.tick()).tiles, platform, bulk, plan.controls.followers)
        self._steps: dict[tuple[Tick, bool], Step] = {}
        self.end_tick = functools.cache(plan.end_tick)
        self.has_panels = self._tuning.has_panels
        self.layouts = [None if kind is Store.CARRY else self._tuning.layouts.get(x) for x, kind in plan.sizes]
        rings = choose_rings(plan, *long_history, most_pulses)
        self.rings = {kept: ring for kept, ring in rings.items() if kept.value not in self._tuning.layouts}
        self.memories = {  # physical state alone, after the plan's own
            Kept(x, Store.CARRY): filters.memory_of(node.filter, x.operands[0])
            for x, (node, _) in self._tuning.forms.items()
            if isinstance(node, filters.Partitioned) and plan.delays.rate(x) % node.filter.block == 0
        }
        self.layouts += [None] * len(self.memories)
        roots = [*plan.outputs, *(check.value for check in plan.checks)]
        self._read = [x for x in roots if not x.timed]
        self._read += [x for value in plan.values if value.timed for x in self._tuning.constants_of(value)]
        self._followers = following(plan.controls.given, ancestors(self._read))  # the tuning's own among them
        self._constants = hoisting.stored_constants(self._read, self._followers, set(plan.controls.derived))
        self._derived = [x for x in self._constants if not isinstance(x.op, (Argument, Literal))]
        self._sources = [x for x in ancestors(self._constants) if not x.op.needs and not hoisting.is_trivial(x)]
        self._static = hoisting.static_tiles(self.lowered(plan.tick()), self._followers)

    def lowered(self, tick: Tick, on_rings: bool = False) -> Step:
        """The plan's step after each rewrite in turn."""
        if (tick, on_rings) not in self._steps:
            step = self.plan.step(tick)
            if tick not in self.plan.ticks:
                verify_tiles(self.plan, tick, step.tiles)
            step = nest_attention(self.plan, step)
            tiles = rewritten(step.tiles, functools.partial(tuning.rewrite, tuning=self._tuning))
            if self.platform == "onnx":
                tiles = with_whole_cells(tiles)
            if on_rings:
                tiles = dict(filters.with_memories(with_rings(tiles, self.rings), list(self.memories)))
            self._steps[tick, on_rings] = step._replace(tiles=tiles)
        return self._steps[tick, on_rings]

    def physical(self, state: State) -> State:
        """The state as a live stream holds it. This and `logical` work on NumPy and on JAX arrays."""
        pairs = zip(self.plan.sizes, state.buffers, strict=True)
        buffers = [self.rings[k].filled(x) if k in self.rings else x for k, x in pairs]
        memories = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), list(self.memories.values()))
        return state._replace(buffers=(*buffers, *memories))

    def logical(self, state: State) -> State:
        pairs = zip(self.plan.sizes, state.buffers, strict=False)
        return state._replace(buffers=tuple(self.rings[k].in_order(*x) if k in self.rings else x for k, x in pairs))

    def held(self, on_rings: bool) -> list[Kept]:
        return [*self.plan.sizes, *(self.memories if on_rings else ())]

    def fixed_weights(self) -> list[int]:
        """The places of the prepared weights that no argument has a part in."""
        values = [*self._constants, *(read.value for read in self._static.stored)]
        sources = ancestors(values)
        varying = following([x for x in sources if isinstance(x.op, Argument)], sources)
        return [k for k, x in enumerate(values) if x not in varying]

    def prepare(self, arguments: Sequence[Array]) -> list[Any]:
        """Do all the work that depends on weights alone."""
        for x, line in self.plan.refused_gradients.items():
            if not x.timed:
                refusing_gradient(line, *evaluate_constants([x], arguments))
        given = [x for x in self._constants if isinstance(x.op, (Argument, Literal))]
        weights = {x: jnp.asarray(array) for x, array in zip(given, evaluate_constants(given, arguments), strict=True)}
        derived, static = [], []
        if self._derived or self._static.stored:
            derived, static = self._derive(evaluate_constants(self._sources, arguments, weights))
        weights.update(zip(self._derived, derived, strict=True))
        return [weights[x] for x in self._constants] + static

    @functools.cached_property
    def _derive(self) -> Any:
        def derive(arrays: list[Array]) -> tuple[list[Any], list[Any]]:
            known = dict(zip(self._sources, arrays, strict=True))
            derived = evaluate_constants(self._derived, (), known, forms.compute)
            known.update(zip(self._derived, derived, strict=True))
            shared = [x for x in self._read if x not in self._followers]
            evaluator = Evaluator(
                self.plan.delays, self.plan.tick(), self._with_constants(known, shared), {}, guarded=True
            )
            evaluator.run(self._static.tiles)
            return derived, [evaluator[key] for key in self._static.stored]

        return jax.jit(derive)

    def _with_constants(self, stored: Mapping[Value, Any], read: Sequence[Value]) -> dict[Key, Any]:
        return dict(zip(map(Read, read), evaluate_constants(read, (), stored, forms.compute), strict=True))

    def init(self, weights: Sequence[Array], derived: Sequence[Any] = ()) -> State:
        plan = self.plan
        buffers = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tuple(plan.state_shapes.values()))
        state = State(jnp.zeros((), np.int32), jnp.zeros((), np.int32), buffers, (), tuple(derived))
        if not plan.lead_in:
            return state
        tick = plan.lead_in_tick()
        nothing = [jnp.zeros(plan.own(x, tick).shape, x.dtype) for x in plan.inputs]
        evaluator = self._run(weights, state._replace(clock=np.int32(-plan.lead_in)), nothing, tick, None, guarded=True)  # type: ignore[arg-type]
        return state._replace(buffers=tuple(forms.in_order(evaluator[Written(kept)]) for kept in plan.sizes))

    def step(
        self,
        weights: Sequence[Array],
        state: State,
        chunks: Sequence[Array],
        width: int = 1,
        guarded: bool = True,
        on_rings: bool = False,
        active: Any = None,
    ) -> tuple[State, list[Any]]:
        """`guarded` keeps frames that do not exist out of gradients. `on_rings` says that the state is physical.

        Where `active` is false the step fills a spare row of a batch, and runs no loop and no callback.
        """
        plan, tick = self.plan, self.plan.tick(width)
        evaluator = self._run(weights, state, chunks, tick, None, guarded, on_rings, active)
        clock, flags = state.clock + np.int32(width), self._checked(evaluator, state.flags)
        if plan.longest < INF:
            most = int(plan.longest) // plan.pulse
            clock, flags = jnp.minimum(clock, most + 1), _raise(flags, Flag.TOO_LONG, clock > most)
        else:
            horizon, cycle, _ = plan.clock
            clock = jnp.where(clock < horizon, clock, clock - -(-width // cycle) * cycle)
        buffers = tuple(forms.in_order(evaluator[Written(kept)]) for kept in self.held(on_rings))
        state = state._replace(clock=clock, flags=flags, buffers=buffers)
        return state, [read and evaluator[read] for read in plan.step(tick).outputs]

    def end(
        self,
        weights: Sequence[Array],
        state: State,
        chunks: Sequence[Array],
        rest: Any,
        width: int = 1,
        guarded: bool = True,
    ) -> tuple[State, list[Any]]:
        """`rest` of the chunks' frames are real, counted in the plan's units."""
        plan, tick = self.plan, self.end_tick(width)
        sizes = [plan.own(x, tick).spans[0].size for x in plan.inputs]
        padded = [window(chunk, x.axes[0], 0, n) for x, chunk, n in zip(plan.inputs, chunks, sizes, strict=True)]
        length = state.clock * plan.pulse + rest
        is_short, fits = length < plan.domain.shortest, evaluate(plan.domain.fits(T), {T.atom: length})
        is_bad = (fits == 0) | (rest < 0) | (rest > width * plan.pulse)
        # At a length that the plan does not stand for, a loop or a callback could meet a frame that does not exist.
        evaluator = self._run(weights, state, padded, tick, rest, guarded, active=~jnp.asarray(is_short | is_bad))
        flags = _raise(self._checked(evaluator, state.flags), Flag.TOO_SHORT, is_short)
        flags = _raise(flags, Flag.TOO_LONG, length > int(min(plan.longest, 2**31 - 1)))
        flags = _raise(flags, Flag.BAD_LENGTH, is_bad)
        results = []
        for x, read in zip(plan.outputs, plan.step(tick).outputs, strict=True):
            assert read is not None
            y = jnp.asarray(evaluator[read])
            results.append(window(y, x.axes[0], 0, plan.tail(x, plan.delays.emitted[x], tick)) if x.axes else y)
        return state._replace(flags=flags), results

    def _run(
        self,
        weights: Sequence[Array],
        state: State,
        chunks: Sequence[Array],
        tick: Tick,
        rest: Any,
        guarded: bool,
        on_rings: bool = False,
        active: Any = None,
    ) -> Evaluator:
        plan = self.plan
        stored = dict(zip(self._constants, weights, strict=False))
        stored.update(zip(plan.controls.derived, state.derived, strict=True))
        arrays = self._with_constants(stored, self._read)
        if tick == plan.tick():  # what leads up to a hoisted tile is traced too, and dropped as dead code
            arrays.update(zip(self._static.stored, weights[len(self._constants) :], strict=True))
        arrays.update(zip(self.held(on_rings), state.buffers, strict=True))
        for x, chunk in zip(plan.inputs, chunks, strict=True):
            is_refused = x in plan.refused_gradients
            arrays[plan.own(x, tick)] = refusing_gradient(plan.refused_gradients[x], chunk) if is_refused else chunk
        rest = rest.astype(np.int32) if hasattr(rest, "astype") else rest
        scalars = {tick.clock.atom: state.clock} | dict.fromkeys(leaves(tick.rest), rest)
        evaluator = Evaluator(plan.delays, tick, arrays, scalars, guarded, active)
        evaluator.run(self.lowered(tick, on_rings).tiles)
        return evaluator

    def _checked(self, evaluator: Evaluator, flags: Any) -> Any:
        checks = self.plan.step(evaluator.tick).checks
        for flag in dict.fromkeys(flag for _, flag in checks):
            found = [evaluator[read].any() for read, own in checks if own is flag]
            flags = _raise(flags, flag, functools.reduce(jnp.logical_or, found))
        return flags


def _raise(flags: Any, flag: Flag, when: Any) -> Any:
    return jnp.where(when, flags | int(flag), flags)
