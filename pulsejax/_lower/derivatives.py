"""Keep a custom derivative when its function is applied to a tile.

JAX holds the derivative as a program for the length that was traced. It is traced at several lengths and merged, as
the function was, and only when someone differentiates.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from pulsejax import _compat
from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import T, time_axes
from pulsejax._index.fit import Fitter
from pulsejax._ir.monoids import is_inexact
from pulsejax._plan.locality import works_per_element, works_per_frame
from pulsejax._rules import rules
from pulsejax._trace.domain import Domain
from pulsejax._trace.flatten import flatten
from pulsejax._trace.graph import Eqn, Graph
from pulsejax._trace.match import matches
from pulsejax._trace.merge import merge
from pulsejax._trace.run import Runner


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

        def backward(xs: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(_interleave(xs, run(_derivative(eqn), xs, _only_inexact(cotangents)), lambda _: None))

        def tangent(xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results, derived = forward(*xs), run(_derivative(eqn), xs, _only_inexact(tangents))
            return results, _interleave(results, derived, lambda x: np.zeros(x.shape, jax.dtypes.float0))

        if eqn.name == "custom_vjp_call":
            reverse = jax.custom_vjp(call)
            reverse.defvjp(lambda *xs: (call(*xs), xs), backward)
            return reverse(*args, *flags)
        forward = jax.custom_jvp(call)
        forward.defjvp(tangent)
        return forward(*args, *flags)


class FixedDerivatives:
    """Calls that see no time axis, as in the body of a scan, run as they were traced at one length.

    Their derivatives may still close over the length. So whoever differentiates a result checks them all first.
    """

    def __init__(self, graph: Graph) -> None:
        self._calls = [eqn for eqn in graph.walk() if eqn.has_custom_derivative and not eqn.varies]
        self._agree: set[tuple[Eqn, int]] = set()
        self._identity = jax.custom_jvp(lambda y: y)
        self._identity.defjvp(self._checked_tangent, symbolic_zeros=True)

    def guarding(self, results: Any) -> Any:
        def guard(y: Any) -> Any:
            return self._identity(y) if isinstance(y, jax.core.Tracer) and is_inexact(y.dtype) else y

        return jax.tree.map(guard, results) if self._calls else results

    def _checked_tangent(self, ys: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        for eqn in self._calls:
            if unseen := {n: original for n, original in eqn.originals.items() if (eqn, n) not in self._agree}:
                self._check(eqn, unseen)
                self._agree.update((eqn, n) for n in unseen)
        return ys[0], tangents[0]

    def _check(self, eqn: Eqn, originals: dict[int, Any]) -> None:
        try:
            first = _traced(eqn, eqn.original, 0)
            others = [_traced(eqn, original, 0) for original in originals.values() if original is not eqn.original]
        except Exception:  # it has no derivative, and JAX says so if this one is needed
            return
        if not all(matches(first, other, 0) for other in others):
            raise _refusal(eqn, "changes with the length")


def _only_inexact(xs: Sequence[Any]) -> list[Any]:
    return [x for x in xs if is_inexact(x.dtype)]


def _interleave(template: Sequence[Any], inexact: Sequence[Any], other: Callable[[Any], Any]) -> list[Any]:
    taken = iter(inexact)
    return [next(taken) if is_inexact(x.dtype) else other(x) for x in template]


def _derivative(eqn: Eqn) -> Graph:
    """A graph of the operands and then the tangents, or cotangents, of the inexact ones. Its T is the time size."""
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

    def call(inexact: list[Any]) -> list[Any]:
        operands = _interleave(primals, inexact, lambda x: x)
        return _only_inexact(_compat.bind(original.primitive, operands, original.params))

    if original.primitive.name == "custom_jvp_call":
        return jax.jvp(call, (_only_inexact(primals),), (directions,))[1]
    return jax.vjp(call, _only_inexact(primals))[1](directions)[0]
