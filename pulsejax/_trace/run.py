"""Run a graph, or one equation, on tiles: with its sizes in T replaced, and with some frames that do not exist."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax import _compat
from pulsejax._frontends.wide_integers import fits_p
from pulsejax._index.describe import Pattern
from pulsejax._index.expr import Expr
from pulsejax._trace.batching import batch_first
from pulsejax._trace.graph import Eqn, Graph, Var, map_param, param_leaves, param_varies

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class Runner:
    """`frames` is the size of every time axis, or of each in turn. `real` is a flag for each frame, or one for all.

    Work on frames that do not exist is harmless, except that a loop need not end on them and a callback would see them.
    """

    def __init__(self, frames: tuple[int, ...] = (), real: Any = None) -> None:
        self.frames, self.real = frames, real

    def graph(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        env: dict[Var, Any] = dict(zip(graph.inputs, args, strict=True))

        def read(v: Var) -> Any:
            if isinstance(v.constant, Pattern):  # rules admit only those that are the same everywhere
                return jnp.broadcast_to(v.constant.render((), (), 0).astype(v.dtype), self.sized(v.shape))
            return env[v] if v.constant is None else v.constant

        for eqn in graph.eqns:
            env.update(zip(eqn.outputs, self.eqn(eqn, [read(v) for v in eqn.inputs]), strict=True))
        return [read(v) for v in graph.outputs]

    def eqn(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        if self.real is not None and eqn.name == "unvmap_any":  # how Equinox decides to raise an error
            return rebind(eqn, [args[0] & jnp.any(self.real)])
        if self.real is not None and eqn.primitive is fits_p:
            return rebind(eqn, [args[0], *(jnp.where(jnp.any(self.real), x, jnp.zeros_like(x)) for x in args[1:])])
        # Under vmap every branch runs, so one that holds a loop is guarded even where all frames exist.
        if eqn.varies or is_hazardous(eqn):
            match eqn.name:
                case "scan":
                    return self._scan(eqn, args)
                case "cond":
                    return self._cond(eqn, args)
                case "while":
                    return self._while(eqn, args)
                case "custom_linear_solve":
                    return self._linear_solve(eqn, args)
                case "custom_jvp_call" | "custom_vjp_call":
                    return self.custom_derivative(eqn, args)
                case "pure_callback" if self.real is not None:
                    return self._callback(eqn, args)
        varying = {key: param for key, param in eqn.params.items() if eqn.varies and param_varies(param)}
        return rebind(eqn, args, **{key: self.sized(param) for key, param in varying.items()})

    def sized(self, param: Any) -> Any:
        sizes = iter(self.frames)
        return map_param(param, lambda e: next(sizes, self.frames[0]) if isinstance(e, Expr) else e)

    def _only_where(self, flag: Any) -> Self:
        inner = copy.copy(self)
        inner.real = flag if self.real is None else self.real & flag
        return inner

    def custom_derivative(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        """A call whose sizes are as traced. Its loops are guarded one by one, and its derivative as a whole."""
        if self.real is None:
            return rebind(eqn, args)

        def guarded(real: Any, *xs: Any) -> list[Any]:
            zeros = [jnp.zeros(self.sized(v.shape), v.dtype) for v in eqn.outputs]
            return list(map(batch_first, lax.cond(real.any(), lambda: rebind(eqn, xs), lambda: zeros)))

        @jax.custom_jvp
        def call(real: Any, *xs: Any) -> list[Any]:
            return list(map(batch_first, Runner(real=real).graph(eqn.params["call_jaxpr"], xs)))

        call.defjvp(lambda xs, tangents: jax.jvp(functools.partial(guarded, xs[0]), xs[1:], tangents[1:]))
        return call(self.real, *args)

    def _scan(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        consts, start, xs = scan_parts(eqn, args)

        def body(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.graph(eqn.params["jaxpr"], [*consts, *carry, *x])
            return results[: len(start)], results[len(start) :]

        length, reverse, unroll = self.sized(eqn.params["length"]), eqn.params["reverse"], eqn.params["unroll"]
        carry, ys = lax.scan(body, start, xs, length, reverse, unroll if isinstance(unroll, int) else 1)
        return [*carry, *ys]

    def _cond(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        def branch(k: int, *xs: Any) -> list[Any]:
            runner = self._only_where(args[0] == k) if is_hazardous(eqn) else self
            return runner.graph(eqn.params["branches"][k], xs)

        if eqn.params.get("branches_platforms") is not None and not eqn.varies:
            return rebind(eqn, args)
        return lax.switch(
            args[0], [functools.partial(branch, k) for k in range(len(eqn.params["branches"]))], *args[1:]
        )

    def _while(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
        test, shape = eqn.params["cond_jaxpr"], eqn.params["cond_jaxpr"].outputs[0].shape

        def goes_on(carry: list[Any]) -> Any:
            (flags,) = self.graph(test, [*args[:first], *carry])
            if self.real is None:
                return flags
            along = [-1 if isinstance(n, Expr) else 1 for n in shape]
            return flags & (self.real.reshape(along) if -1 in along else self.real.any())

        def body(carry: list[Any]) -> list[Any]:
            # Under vmap the test has one answer per frame, and frames that are done stay as they are.
            flags = goes_on(carry)
            runner = self._only_where(flags) if not shape else self
            new = runner.graph(eqn.params["body_jaxpr"], [*args[first:second], *carry])
            if not shape:
                return new
            spread = [lax.broadcast_in_dim(flags, np.shape(x), range(flags.ndim)) for x in new]
            return [lax.select(*choice) for choice in zip(spread, new, carry, strict=True)]

        return lax.while_loop(lambda carry: goes_on(carry).any(), body, list(args[second:]))

    def _linear_solve(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        graphs, lengths, rest = eqn.params["jaxprs"], eqn.params["const_lengths"], iter(args)
        matvec, _, solve, transposed = ([next(rest) for _ in range(count)] for count in lengths)
        b = list(rest)

        def solver(graph: Graph, consts: list[Any]) -> Callable[..., tuple[list[Any], list[Any]]]:
            def run(_: object, xs: list[Any]) -> tuple[list[Any], list[Any]]:
                results = self.graph(graph, [*consts, *xs])
                return results[: len(b)], results[len(b) :]

            return run

        x, others = lax.custom_linear_solve(
            lambda xs: self.graph(graphs.matvec, [*matvec, *xs]),
            b,
            solver(graphs.solve, solve),
            graphs.transpose_solve and solver(graphs.transpose_solve, transposed),
            has_aux=True,
        )
        return [*x, *others]

    def _callback(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        types = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in eqn.outputs]

        def call(real: Any, *xs: Any) -> list[Any]:
            return list(eqn.original.params["callback"](*xs)) if real else [np.zeros(x.shape, x.dtype) for x in types]

        return jax.pure_callback(call, types, self.real.any(), *args, vmap_method="sequential")


def run_graph(graph: Graph, args: Sequence[Any]) -> list[Any]:
    """A graph whose sizes are numbers."""
    return Runner().graph(graph, args)


def inner_graphs(eqn: Eqn) -> list[Graph]:
    return list(param_leaves(tuple(eqn.params.values()), Graph))


def backward_passes(eqn: Eqn) -> list[Eqn]:
    """The calls with a `custom_vjp` that it is, or holds."""
    if eqn.name == "custom_vjp_call":
        return [eqn]
    return [call for graph in inner_graphs(eqn) for inner in graph.eqns for call in backward_passes(inner)]


def is_hazardous(eqn: Eqn) -> bool:
    """Whether it is, or holds, a loop that the data must end or a call of the user's Python."""
    if eqn.name in ("while", "pure_callback") or eqn.primitive is fits_p:
        return True
    return any(is_hazardous(inner) for graph in inner_graphs(eqn) for inner in graph.eqns)


def rebind(eqn: Eqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply the equation's primitive to other operands. Parameters not named in `changes` pass through."""
    if eqn.name in ("div", "rem") and jnp.issubdtype(eqn.outputs[0].dtype, jnp.integer) and _may_be_zero(args[1]):
        return [_divided(eqn.name, *args)]
    if _is_signed_square(eqn, args):  # XLA takes it to be positive, even where it wraps around
        return [args[0] * (args[0] + np.ones((), args[0].dtype)) - args[0]]
    return _compat.bind(eqn.primitive, args, eqn.original.params | changes)


def _is_signed_square(eqn: Eqn, args: Sequence[Any]) -> bool:
    if eqn.name not in ("mul", "square", "integer_pow") or eqn.params.get("y", 2) != 2 or args[0] is not args[-1]:
        return False
    is_traced = isinstance(args[0], jax.core.Tracer) and args[0].dtype == eqn.outputs[0].dtype
    return is_traced and jnp.issubdtype(args[0].dtype, jnp.signedinteger)


def _may_be_zero(x: Any) -> bool:
    return isinstance(x, jax.Array) or not np.all(x)


def _divided(name: str, x: Any, y: Any) -> Any:
    """XLA's own results. Some versions crash on folding a division by zero, as at a position before the start."""
    is_zero = jnp.equal(y, 0)
    y = jnp.where(is_zero, 1, y)
    return (
        jnp.where(is_zero, ~jnp.zeros_like(x), lax.div(x, y)) if name == "div" else jnp.where(is_zero, x, lax.rem(x, y))
    )


def scan_parts(eqn: Eqn, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's operands as constants, carry and scanned."""
    consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    return list(items[:consts]), list(items[consts : consts + carry]), list(items[consts + carry :])


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
