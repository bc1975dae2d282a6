"""One jaxpr to a graph: calls inlined, dead equations dropped, sources kept."""

import inspect
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from pulsejax import _compat
from pulsejax._errors import PulsifyError, Reason
from pulsejax._trace.counted import without_counters
from pulsejax._trace.graph import Eqn, Graph, Var, live, map_param
from pulsejax._trace.source import Source, is_users
from pulsejax._trace.surroundings import Callback

INLINED = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "composite": "jaxpr",
    "xla_metadata_call": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_vmap_call": "call",
}


def flatten(jaxpr: Any, length: int, captured: list[Any] | None = None, caller: Source | None = None) -> Graph:
    """The graph of `jaxpr`, whose first inputs are the `captured` constants."""
    known = _constants(captured or [])
    inputs = [Var(v.aval.shape, v.aval.dtype) for v in _compat.open_jaxpr(jaxpr)[0].invars[len(known) :]]
    eqns: list[Eqn] = []
    outputs = _inline(jaxpr, known + inputs, length, caller, eqns)
    return Graph(inputs, live(eqns, outputs), outputs)


def _constants(values: list[Any]) -> list[Var]:
    return [_constant(jax.typeof(value), value) for value in values]


def _constant(aval: Any, value: Any) -> Var:
    return Var(
        aval.shape, aval.dtype, constant=value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)
    )


def _inline(closed: Any, args: list[Var], length: int, caller: Source | None, eqns: list[Eqn]) -> list[Var]:
    jaxpr, consts = _compat.open_jaxpr(closed)
    env = {v: _constant(v.aval, value) for v, value in zip(jaxpr.constvars, consts, strict=True)}
    env.update(zip(jaxpr.invars, args, strict=True))

    def read(v: Any) -> Var:
        return _constant(v.aval, v.val) if isinstance(v, Literal) else env[v]

    for original in jaxpr.eqns:
        name, inputs = original.primitive.name, [read(v) for v in original.invars]
        source = Source(original.source_info.traceback, caller)
        if _compat.is_jaxpr(body := original.params.get(INLINED.get(name))):
            outputs = _inline(body, inputs, length, source, eqns)
        else:
            eqn = Eqn(original.primitive, _params(original, length, source), inputs, source, {length: original})
            if original.effects:
                raise PulsifyError(
                    f"{name} does more than compute a value, and a stream would do it once per pulse.",
                    Reason.EFFECT,
                    [source.line],
                    "Return the value from the function, and print or store it outside.",
                )
            outputs = eqn.outputs = [Var(v.aval.shape, v.aval.dtype, eqn, k) for k, v in enumerate(original.outvars)]
            if name == "scan" and (rewritten := without_counters(eqn)):
                body, captured, _ = _compat.trace(rewritten, [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in inputs])
                outputs = _inline(body, _constants(captured) + inputs, length, source, eqns)
            else:
                eqns.append(eqn)
        env.update(zip(original.outvars, outputs, strict=True))
    return [read(v) for v in jaxpr.outvars]


def _params(original: Any, length: int, source: Source) -> dict[str, Any]:
    def convert(leaf: Any) -> Any:
        if _compat.is_jaxpr(leaf):
            return flatten(leaf, length, caller=source)
        if isinstance(leaf, jax.core.ShapedArray):
            return leaf.shape, leaf.dtype
        if inspect.isfunction(fn := getattr(leaf, "func", leaf)) and is_users(fn.__code__.co_filename):
            return Callback(leaf)  # in a primitive of the user's
        return int(leaf) if isinstance(leaf, np.integer) else leaf

    params = {key: map_param(param, convert) for key, param in _compat.normal_params(original).items()}
    if original.primitive.name == "pure_callback":
        params["callback"] = Callback(params["callback"])
    if original.primitive.name == "slice" and params["strides"] is None:
        params["strides"] = (1,) * len(params["start_indices"])
    return params
