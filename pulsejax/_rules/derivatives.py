"""Keep a custom derivative when its function is applied to a tile.

JAX holds the derivative as a program for the length that was traced. It is traced at several lengths and merged, as
the function was, and only when someone differentiates.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax import _compat
from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import T, at_length, time_axes
from pulsejax._index.expr import Expr, Size
from pulsejax._index.fit import Fitter
from pulsejax._plan.builder import Builder
from pulsejax._plan.ops import Argument, Choose, Index, Map
from pulsejax._plan.values import Value, ancestors
from pulsejax._trace.flatten import flatten
from pulsejax._trace.graph import Eqn, Graph
from pulsejax._trace.merge import merge
from pulsejax._trace.run import REBUILT, Resize, run_graph
from pulsejax._trace.sample import Domain

_SUMS = ("add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type")
_PRODUCTS = ("mul", "div", "dot_general")


def works_per_frame(graph: Graph, size: Size, domain: Domain, sums: bool = False) -> bool:
    """Whether each frame of the results depends on that frame alone. With `sums`, totals over time may result too."""
    b = Builder(domain, [None] * len(graph.inputs))
    try:
        args = [b.add(Argument(k), v.shape, v.dtype) for k, v in enumerate(graph.inputs)]
        values = ancestors(b.translate(graph, args))
    except PulsifyError:
        return False
    variables = [v for eqn in graph.walk() for v in eqn.outputs]
    if any(n is not size for v in variables for n in v.shape if isinstance(n, Expr)):
        return False
    if any(eqn.name == "iota" and eqn.params["dimension"] in time_axes(eqn.outputs[0].shape) for eqn in graph.walk()):
        return False
    if any(not isinstance(getattr(v.constant, "formula", 0), int) for v in graph.constants()):
        return False
    return all(_is_local(x) or (sums and _is_summed(x)) for x in values if x.timed)


def _is_local(x: Value) -> bool:
    op = x.op
    plain = (isinstance(op, Map) or not (op.needs or isinstance(op, Index))) and not isinstance(op, Choose)
    return len(x.axes) < 2 and not x.late and (plain or (isinstance(op, Index) and isinstance(op.formula, int)))


def _is_summed(x: Value) -> bool:
    if x.op.remembers or x.op.final:
        return x.name in ("reduce_sum", "dot_general")
    late = [need.value.late for need in x.op.needs]
    scaled = late == [True, False] or (late == [False, True] and x.name != "div")
    linear = x.op.moves or (x.name in _SUMS and all(late)) or (x.name in _PRODUCTS and scaled)
    return x.late and not x.axes and linear


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _only_inexact(xs: Sequence[Any]) -> list[Any]:
    return [x for x in xs if _is_inexact(x)]


def _interleave(template: Sequence[Any], inexact: Sequence[Any], other: Callable[[Any], Any]) -> list[Any]:
    taken = iter(inexact)
    return [next(taken) if _is_inexact(x) else other(x) for x in template]


@functools.lru_cache(maxsize=1024)
def _derivative(eqn: Eqn) -> Graph:
    """A graph of the operands and then the tangents, or cotangents, of the inexact ones. Its T is the time size."""
    slot, axis = next((k, time_axes(v.shape)[0]) for k, v in enumerate(eqn.inputs) if time_axes(v.shape))
    originals = {eqn.originals[n].invars[slot].aval.shape[axis]: eqn.originals[n] for n in eqn.fitted}
    graphs = []
    for length, original in originals.items():
        avals = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in original.invars]
        results = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in original.outvars]
        directions = _only_inexact(avals if eqn.name == "custom_jvp_call" else results)
        jaxpr, captured, _ = _compat.trace(functools.partial(_differentiate, original), avals + directions)
        graphs.append(flatten(jaxpr, length, captured, eqn.source))
    try:
        graph = merge(graphs, Fitter(list(originals), 1))
    except PulsifyError:
        graph = None
    if graph is None or not works_per_frame(graph, T, Domain(), sums=eqn.name == "custom_vjp_call"):
        raise PulsifyError(
            "this function's own derivative mixes frames, so it cannot be applied per pulse.",
            Reason.GRADIENT,
            [eqn.line],
            "Make the derivative work frame by frame, or differentiate the offline function.",
        )
    return graph


def _differentiate(original: Any, *args: Any) -> list[Any]:
    primals, directions = args[: len(original.invars)], list(args[len(original.invars) :])

    def call(inexact: list[Any]) -> list[Any]:
        operands = _interleave(primals, inexact, lambda x: x)
        return _only_inexact(_compat.bind(original.primitive, operands, original.params))

    if original.primitive.name == "custom_jvp_call":
        return jax.jvp(call, (_only_inexact(primals),), (directions,))[1]
    return jax.vjp(call, _only_inexact(primals))[1](directions)[0]


def _rebuild(eqn: Eqn, args: Sequence[Any], resize: Resize, real: Any) -> list[Any]:
    def call(*xs: Any) -> list[Any]:
        return run_graph(eqn.params["call_jaxpr"], xs, resize, real)

    def derive(primals: Sequence[Any], directions: Sequence[Any]) -> list[Any]:
        length = resize(next(n for v in eqn.inputs for n in v.shape if isinstance(n, Expr)))
        return run_graph(_derivative(eqn), [*primals, *directions], lambda n: at_length(n, length))

    if eqn.name == "custom_vjp_call":
        reverse = jax.custom_vjp(call)
        reverse.defvjp(
            lambda *xs: (call(*xs), xs),
            lambda xs, cotangents: tuple(_interleave(xs, derive(xs, _only_inexact(cotangents)), lambda _: None)),
        )
        return reverse(*args)
    forward = jax.custom_jvp(call)

    @forward.defjvp
    def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = forward(*primals)
        derived = derive(primals, _only_inexact(tangents))
        return results, _interleave(results, derived, lambda x: np.zeros(x.shape, jax.dtypes.float0))

    return forward(*args)


REBUILT.update(custom_jvp_call=_rebuild, custom_vjp_call=_rebuild)
