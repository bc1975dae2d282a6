"""Keep a custom derivative when its function is applied to a tile.

JAX holds the derivative as a program for the length that was traced. It is traced at several lengths and merged, as
the function was, and only when someone differentiates.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from pulsejax import _compat
from pulsejax._define.watching import watched
from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import T, time_axes
from pulsejax._index.fit import Fitter
from pulsejax._ir.monoids import is_inexact
from pulsejax._ir.nodes import Call, Primitive, Recall, Scan
from pulsejax._ir.ops import Map, Recurrence
from pulsejax._ir.steps import Grid, Key, Read, Store, Tick, Written
from pulsejax._ir.values import Value
from pulsejax._lower import backward
from pulsejax._plan.locality import works_per_element, works_per_frame
from pulsejax._plan.plan import Plan
from pulsejax._rules import rules
from pulsejax._trace.domain import Domain
from pulsejax._trace.flatten import flatten
from pulsejax._trace.graph import Eqn, Graph, subgraph
from pulsejax._trace.match import matches
from pulsejax._trace.merge import merge
from pulsejax._trace.run import Runner, backward_passes


class DifferentiableRunner(Runner):
    def custom_derivative(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        if not eqn.varies:
            return super().custom_derivative(eqn, args)
        # The flags are operands, because a custom derivative must not close over a traced value.
        flags, frames = [] if self.real is None else [self.real], self.frames

        def run(graph: Graph, xs: Sequence[Any], directions: Sequence[Any] = ()) -> list[Any]:
            return DifferentiableRunner(frames, *xs[len(args) :]).graph(graph, [*xs[: len(args)], *directions])

        def call(*xs: Any) -> list[Any]:
            return run(eqn.params["call_jaxpr"], xs)

        count, derivative = len(eqn.outputs), functools.cache(lambda: _derivative(eqn))

        def saving(*xs: Any) -> tuple[list[Any], Sequence[Any]]:
            graph = derivative()
            return run(subgraph(graph.inputs[: len(args)], graph.eqns, graph.outputs[:count]), xs), xs

        def pull(xs: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(_interleave(xs, run(derivative(), xs, _only_inexact(cotangents))[count:], lambda _: None))

        def tangent(xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            ys = run(derivative(), xs, _only_inexact(tangents))
            return ys[:count], _interleave(ys[:count], ys[count:], lambda x: np.zeros(x.shape, jax.dtypes.float0))

        if eqn.name == "custom_vjp_call":
            reverse = jax.custom_vjp(call)
            reverse.defvjp(saving, pull)
            return reverse(*args, *flags)
        forward = jax.custom_jvp(call)
        forward.defjvp(tangent)
        return forward(*args, *flags)


class DerivativeChecks:
    """What whoever differentiates a result checks first: that steps can run each backward pass, and the fixed calls.

    Those see no time axis and run as they were traced at one length. Their derivatives may still close over it.
    """

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._plan, self._unchecked = plan, list(_backward_calls(plan))
        self._calls = [eqn for eqn in graph.walk() if eqn.has_custom_derivative and not eqn.varies]
        self._agree: set[tuple[Eqn, int]] = set()

    def guarding(self, results: Any) -> Any:
        has_checks = self._calls or self._unchecked
        return jax.tree.map(functools.partial(watched, self._check_all), results) if has_checks else results

    def _check_all(self) -> None:
        for call, value in self._unchecked:
            _check_backward(call, value, self._plan)
        self._unchecked = []
        for eqn in self._calls:
            if unseen := {n: original for n, original in eqn.originals.items() if (eqn, n) not in self._agree}:
                self._check(eqn, unseen)
                self._agree.update((eqn, n) for n in unseen)

    def _check(self, eqn: Eqn, originals: dict[int, Any]) -> None:
        try:
            first = _traced(eqn, eqn.original, 0)
            others = [_traced(eqn, original, 0) for original in originals.values() if original is not eqn.original]
        except Exception:  # it has no derivative, and JAX says so if this one is needed
            return
        if not all(matches(first, other, 0) for other in others):
            raise _refusal(eqn, "changes with the length")


def _backward_calls(plan: Plan) -> Iterator[tuple[Eqn, Value]]:
    """Each `custom_vjp` that steps run, and the value that it helps to make."""
    for x in plan.values:
        if isinstance(op := x.op, Recurrence) and isinstance(op.accumulator, Scan):
            yield from ((call, x) for eqn in op.accumulator.body.eqns for call in backward_passes(eqn))
        elif isinstance(op, Map) and isinstance(op.node, (Primitive, Call)) and op.node.eqn and x.timed and not x.late:
            yield from ((call, x) for call in backward_passes(op.node.eqn))


def _check_backward(call: Eqn, value: Value, plan: Plan) -> None:
    """Offline a backward pass runs once on all frames, or in a scan once on each. Steps must add up to that.

    Only a stream's frames are computed exactly once. Anything else gets its cotangent in parts, step by step. A sum
    over a tile takes in frames that do not exist, and no tile holds masked scores or frames that nothing needs.
    """
    try:
        graph = _derivative(call) if call.varies else _traced(call, call.original, 0)
    except Exception:  # it has no derivative here, and that is said if this one is needed
        return
    is_in_scan = isinstance(value.op, Recurrence)
    is_in_parts = not (is_in_scan or (call.varies and value.data))
    has_all_frames = value in plan.delays.delay and all(_is_used_at_once(value, plan, tick) for tick in plan.ticks)
    vanishes = backward.vanishing(graph, graph.inputs[len(call.inputs) :], linearly=is_in_parts)
    for v, is_zero in list(zip(graph.outputs, vanishes, strict=True))[len(call.outputs) :]:
        if is_in_parts and not is_zero:
            raise _refusal(call, "is not linear in its cotangent")
        if not (is_zero or (has_all_frames and (is_in_scan or time_axes(v.shape)))):
            raise _refusal(call, "need not be zero where its cotangent is")


def _is_used_at_once(stream: Value, plan: Plan, tick: Tick) -> bool:
    """Whether a step's own frames reach its results. JAX runs no backward pass for frames that are only kept."""
    step = plan.step(tick)
    carries = [key for key in step.tiles if isinstance(key, Written) and key.kept.kind is Store.CARRY]
    used: set[Key | None] = {*step.outputs, *carries}
    for key, tile in reversed(list(step.tiles.items())):
        if isinstance(key, Read) and isinstance(tile.node, Recall) and isinstance(start := tile.inputs[0], Grid):
            if isinstance(start.formula, int) and start.formula + key.spans[0].size <= 0:
                continue
        if key in used:
            used.update(tile.inputs)
    return plan.own(stream, tick) in used


def _only_inexact(xs: Sequence[Any]) -> list[Any]:
    return [x for x in xs if is_inexact(x.dtype)]


def _interleave(template: Sequence[Any], inexact: Sequence[Any], other: Callable[[Any], Any]) -> list[Any]:
    taken = iter(inexact)
    return [next(taken) if is_inexact(x.dtype) else other(x) for x in template]


def _derivative(eqn: Eqn) -> Graph:
    """A graph of the operands and then the tangents, or cotangents, of the inexact ones. Its T is the time size.

    It gives the results first, since a rule may compute those in its own way.
    """
    slot, axis = next((k, time_axes(v.shape)[0]) for k, v in enumerate(eqn.inputs) if time_axes(v.shape))
    sizes = {length: original.invars[slot].aval.shape[axis] for length, original in eqn.originals.items()}
    traces = {sizes[length]: _traced(eqn, original, length) for length, original in eqn.originals.items()}
    fitted = list(dict.fromkeys(sizes[length] for length in eqn.fitted))
    try:
        graph = merge([traces[size] for size in fitted], Fitter(fitted, 1))
    except PulsifyError:
        raise _refusal(eqn, "changes with the length") from None
    # With one frame, or none, JAX leaves out sums and broadcasts.
    if not all(matches(graph, traced, size) for size, traced in traces.items() if size > 1):
        raise _refusal(eqn, "changes with the length")
    if len(time_axes(eqn.outputs[0].shape)) > 1:
        is_local = works_per_element(graph, Domain(), rules())
    else:
        is_local = works_per_frame(graph, T, Domain(), rules(), sums=eqn.name == "custom_vjp_call")
    if not is_local:
        raise _refusal(eqn, "mixes frames")
    return graph


def _refusal(eqn: Eqn, problem: str) -> PulsifyError:
    return PulsifyError(
        f"this function's own derivative {problem}, so it cannot be applied per pulse.",
        Reason.GRADIENT,
        [eqn.line],
        "Make the derivative work frame by frame, or differentiate the offline function.",
    )


def _traced(eqn: Eqn, original: Any, length: int) -> Graph:
    operands = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in original.invars]
    results = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in original.outvars]
    directions = _only_inexact(operands if eqn.name == "custom_jvp_call" else results)
    jaxpr, captured, _ = _compat.trace(functools.partial(_differentiate, original), operands + directions)
    return flatten(jaxpr, length, captured, eqn.source)


def _differentiate(original: JaxprEqn, *args: Any) -> list[Any]:
    primals, directions = args[: len(original.invars)], list(args[len(original.invars) :])

    def call(inexact: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _compat.bind(original.primitive, _interleave(primals, inexact, lambda x: x), original.params)
        return _only_inexact(results), list(results)

    if original.primitive.name == "custom_jvp_call":
        _, tangents, results = jax.jvp(call, (_only_inexact(primals),), (directions,), has_aux=True)
        return [*results, *tangents]
    _, pull, results = jax.vjp(call, _only_inexact(primals), has_aux=True)
    return [*results, *pull(directions)[0]]
