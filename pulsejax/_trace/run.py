"""Run a graph, or one equation, with its sizes in T replaced by numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax import _compat
from pulsejax._index.describe import Pattern
from pulsejax._index.expr import Expr, Size
from pulsejax._trace.graph import Eqn, Graph, Var, map_param, param_leaves, param_varies

Resize = Callable[[Size], int]
Runner = Callable[[Eqn, Sequence[Any], Resize, Any], list[Any]]

# Primitives that hold a graph are built again through JAX's public interface, around that graph resized.
REBUILT: dict[str, Runner] = {}


def run_graph(graph: Graph, args: Sequence[Any], resize: Resize, real: Any = None) -> list[Any]:
    """`real` marks the frames that exist, or is one flag for all. A loop need never end on the others, so it stops."""
    env: dict[Var, Any] = dict(zip(graph.inputs, args, strict=True))

    def read(v: Var) -> Any:
        if isinstance(v.constant, Pattern):  # rules admit only those that are the same everywhere
            value = v.constant.render((), (), 0).astype(v.dtype)
            return jnp.broadcast_to(value, tuple(map(resize, v.shape)))
        return env[v] if v.constant is None else v.constant

    for eqn in graph.eqns:
        env.update(zip(eqn.outputs, run_eqn(eqn, [read(v) for v in eqn.inputs], resize, real), strict=True))
    return [read(v) for v in graph.outputs]


def run_eqn(eqn: Eqn, args: Sequence[Any], resize: Resize, real: Any = None) -> list[Any]:
    gated = real is not None and eqn.name in ("scan", "cond", "while") and has_loop(eqn)
    if (eqn.varies or gated) and eqn.name in REBUILT:
        return REBUILT[eqn.name](eqn, args, resize, real)
    varying = {key: param for key, param in eqn.params.items() if eqn.varies and param_varies(param)}
    sized = {key: map_param(param, lambda e: resize(e) if isinstance(e, Expr) else e) for key, param in varying.items()}
    return rebind(eqn, args, **sized)


def has_loop(eqn: Eqn) -> bool:
    graphs = param_leaves(tuple(eqn.params.values()), Graph)
    return eqn.name == "while" or any(inner.name == "while" for graph in graphs for inner in graph.walk())


def rebind(eqn: Eqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply the equation's primitive to other operands. Parameters not named in `changes` pass through."""
    return _compat.bind(eqn.primitive, args, eqn.original.params | changes)


def unsized(e: Size) -> int:
    assert isinstance(e, int), f"{e} depends on the length"
    return e


def scan_parts(eqn: Eqn, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's operands as constants, carry and scanned."""
    consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    return list(items[:consts]), list(items[consts : consts + carry]), list(items[consts + carry :])


def _scan(eqn: Eqn, args: Sequence[Any], resize: Resize, real: Any) -> list[Any]:
    consts, start, xs = scan_parts(eqn, args)

    def body(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run_graph(eqn.params["jaxpr"], [*consts, *carry, *x], resize, real)
        return results[: len(start)], results[len(start) :]

    length, reverse, unroll = resize(eqn.params["length"]), eqn.params["reverse"], eqn.params["unroll"]
    carry, ys = lax.scan(body, start, xs, length, reverse, unroll if isinstance(unroll, int) else 1)
    return [*carry, *ys]


def _cond(eqn: Eqn, args: Sequence[Any], resize: Resize, real: Any) -> list[Any]:
    branches = [lambda *xs, graph=graph: run_graph(graph, xs, resize, real) for graph in eqn.params["branches"]]
    return lax.switch(args[0], branches, *args[1:])


def _while(eqn: Eqn, args: Sequence[Any], resize: Resize, real: Any) -> list[Any]:
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        (flags,) = run_graph(eqn.params["cond_jaxpr"], [*args[:first], *carry], resize, real)
        if real is None:
            return flags
        shape = eqn.params["cond_jaxpr"].outputs[0].shape
        along = [-1 if isinstance(n, Expr) else 1 for n in shape]
        return flags & (real.reshape(along) if -1 in along else real.any())

    def body(carry: list[Any]) -> list[Any]:
        # Under vmap the test has one answer per frame, and frames that are done stay as they are.
        flags, new = goes_on(carry), run_graph(eqn.params["body_jaxpr"], [*args[first:second], *carry], resize, real)
        spread = [lax.broadcast_in_dim(flags, np.shape(x), range(flags.ndim)) for x in new]
        return [lax.select(*choice) for choice in zip(spread, new, carry, strict=True)]

    return lax.while_loop(lambda carry: goes_on(carry).any(), body, list(args[second:]))


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


REBUILT.update({"scan": _scan, "cond": _cond, "while": _while})
