"""A plan's programs for the native compiler, which live streams and exported libraries run."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._define.arrays import Array
from pulsejax._ir.steps import Kept, Store
from pulsejax._lower.flat.graphs import ArrayType, Unsupported, blaming, types_of
from pulsejax._lower.native import executable
from pulsejax._lower.native.executable import Executable, Prepared
from pulsejax._lower.native.stock import Weight, results_of
from pulsejax._lower.native.weights import Weights
from pulsejax._lower.program import Program, State
from pulsejax._lower.rings import MOST_PULSES
from pulsejax._lower.width import widest
from pulsejax._runtime import limits
from pulsejax._runtime.engine import chunk_examples
from pulsejax._runtime.planned import Planned
from pulsejax._trace.graph import Graph

_CACHED_BYTES = 2**20  # fewer weights than this stay in a core's cache from step to step
_FEW_OPERATIONS = 100
_RING_BYTES = 512
_SHORT_VECTOR = 16


class Functions:
    """The untuned program, as functions of the prepared weights and then of flat arrays, the state's first."""

    def __init__(self, planned: Planned) -> None:
        self._planned, plan, originals = planned, planned.plan, planned.signature.weight_types
        # A wider step pays if it saves reading the weights again, or if it is quick to build and saves calls.
        size = limits.size_in_bytes([*originals, *(v.constant for v in planned.graph.constants() if _is_array(v))])
        pays = size >= _CACHED_BYTES or sum(1 for _ in planned.graph.walk()) <= _FEW_OPERATIONS
        self.backlog_width = min(widest(plan), MOST_PULSES) if pays else 1
        long_history = _RING_BYTES, max(self.backlog_width, 2)
        self.program: Program = planned.program("native", False, long_history, self.backlog_width)
        self.logical = planned.state_types
        self.control_types = [ArrayType(x.shape, x.dtype) for x in planned.signature.controls.leaves]
        physical = jax.eval_shape(self.program.physical, self.logical)
        self.tree: Any = jax.tree.structure(physical)
        self.state = types_of(physical)
        buffers = zip(self.program.held(on_rings=True), physical.buffers, strict=True)
        orders = [self._order(kept, x) for kept, buffer in buffers for x in jax.tree.leaves(buffer)]
        self.orders = [(), (), *orders, *(tuple(range(len(x.shape))) for x in physical.derived)]

    def _order(self, kept: Kept, x: ArrayType) -> tuple[int, ...]:
        """Time goes outermost where a step has too few frames to fill vectors along it."""
        axes = range(len(x.shape))
        if kept.kind is Store.CARRY or not axes:
            return tuple(axes)
        time, rate = kept.value.axes[0], self._planned.plan.delays.rate(kept.value)
        is_last = math.prod(x.shape[time + 1 :]) == 1
        is_short = rate < min(math.prod(x.shape[:time]), _SHORT_VECTOR)
        return (time, *(axis for axis in axes if axis != time)) if is_last and is_short else tuple(axes)

    def advanced(self, width: int, weights: Sequence[Array], arrays: Sequence[Any]) -> tuple[State, list[Any]]:
        state, chunks = self.tree.unflatten(arrays[: len(self.state)]), arrays[len(self.state) :]
        return self.program.step(weights, state, chunks, width, guarded=False, on_rings=True)

    def step(self, width: int, weights: Sequence[Array], *arrays: Any) -> list[Any]:
        return jax.tree.leaves(self.advanced(width, weights, arrays))

    def step_types(self, width: int) -> list[ArrayType]:
        return self.state + types_of(chunk_examples(self._planned, width))

    def end(self, weights: Sequence[Array], *arrays: Any) -> list[Any]:
        state, (*chunks, rest) = self.tree.unflatten(arrays[: len(self.state)]), arrays[len(self.state) :]
        state, results = self.program.end(weights, self.program.logical(state), chunks, rest, guarded=False)
        return [*results, state.flags]

    def end_types(self) -> list[ArrayType]:
        return [*self.step_types(1), ArrayType((), np.dtype(np.int32))]

    def derive(self, *arrays: Any) -> Sequence[Any]:
        """Of the model's own arguments, and then the controls."""
        planned, count = self._planned, len(self._planned.signature.weight_types)
        return planned.derive(planned.shared_constants(arrays[:count]), arrays[count:])

    def obstacle(self) -> Unsupported | None:
        weights = types_of(jax.eval_shape(self.program.prepare, self._planned.signature.weight_types))

        step = lambda *arrays: self.step(1, arrays[: len(weights)], *arrays[len(weights) :])
        try:
            with blaming(self._planned.graph):
                executable.check(executable.trace(step, [], weights + self.step_types(1)))
        except Unsupported as error:
            return error
        return None


def _is_array(v: Any) -> bool:
    return isinstance(v.constant, (np.ndarray, jax.Array))


class Builds:
    """A plan's programs, for all models whose weights fit the same 16-bit types."""

    def __init__(self, functions: Functions, given: Sequence[Weight]) -> None:
        self._functions, self._given, self._packed, prepare = functions, given, Weights(), functions.program.prepare
        try:
            self._prepared = executable.precomputed(lambda *arrays: prepare(arrays), given)
        except Unsupported:  # such as a matrix inverse, or random weights: they are made once, so XLA will do
            types = jax.eval_shape(prepare, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in given])
            self._prepared = Prepared(results_of(lambda stock: prepare(stock.arguments), types), list)

    def graph(self, fn: Callable[..., list[Any]], types: Sequence[ArrayType]) -> Graph:
        return self.graph_with_arguments(lambda weights, _, *arrays: fn(weights, *arrays), types)

    def graph_with_arguments(self, fn: Callable[..., list[Any]], types: Sequence[ArrayType]) -> Graph:
        """`fn` also takes the model's own arguments, after the prepared weights."""
        weights, views = self._prepared
        count, constants = len(weights), [*weights, *self._given]
        flat = lambda *arrays: fn(views(arrays[:count]), arrays[count : len(constants)], *arrays[len(constants) :])
        return executable.trace(flat, constants, types)

    def step(self, width: int, streams: int, is_timed: bool = False) -> Executable:
        """For several streams, every array has a first axis more."""
        functions = self._functions
        step, types = functools.partial(functions.step, width), functions.step_types(width)
        if streams == 1:
            graph, orders = self.graph(step, types), functions.orders
        else:
            rows = [ArrayType((streams, *x.shape), x.dtype) for x in types]
            graph = self.graph(lambda weights, *arrays: jax.vmap(functools.partial(step, weights))(*arrays), rows)
            orders = [(0, *(axis + 1 for axis in order)) for order in functions.orders]
        return executable.build(graph, self._packed, orders, len(orders), is_timed=is_timed)

    def end(self) -> Executable:
        functions = self._functions
        return executable.build(self.graph(functions.end, functions.end_types()), self._packed, functions.orders)

    def init(self) -> Executable:
        init = lambda weights, *derived: jax.tree.leaves(self._functions.program.init(weights, derived))
        return executable.build(self.graph(init, types_of(self._functions.logical.derived)), self._packed)

    def derive(self) -> Executable:
        functions = self._functions
        return executable.build(executable.trace(functions.derive, self._given, functions.control_types), self._packed)
