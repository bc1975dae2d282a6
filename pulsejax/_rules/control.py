"""Calls, branches and loops that hold a graph. One that works frame by frame is kept whole; others are opened."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax import _compat
from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.expr import Expr
from pulsejax._plan import meaning
from pulsejax._plan.builder import Builder, rule
from pulsejax._plan.frame import Frame
from pulsejax._plan.values import Grid, Op, Spans, Tile, Value
from pulsejax._rules import movement, pointwise
from pulsejax._rules.axes import per_frame
from pulsejax._rules.derivatives import works_per_frame
from pulsejax._rules.recurrent import scan_over_time
from pulsejax._trace.graph import Eqn, Graph, param_leaves
from pulsejax._trace.run import has_loop, run_eqn, scan_parts


def _whole(b: Builder, eqn: Eqn, operands: Sequence[Value]) -> list[Value] | None:
    """The equation on a tile, as it stands, if all that it holds works frame by frame."""
    shapes = [v.shape for v in (*eqn.inputs, *eqn.outputs)]
    sizes = {tuple(n for n in shape if isinstance(n, Expr)) for shape in shapes}
    if len(sizes - {()}) != 1 or len(size := max(sizes, key=len)) != 1:
        return None
    if not all(size[0] in v.shape for v in eqn.outputs):
        return None
    if not all(works_per_frame(graph, size[0], b.domain) for graph in param_leaves(tuple(eqn.params.values()), Graph)):
        return None
    loops = [b.add(_Exists(), size, np.dtype(bool))] if has_loop(eqn) else []

    def apply(tile: Sequence[int], *xs: Any) -> list[Any]:
        return run_eqn(eqn, xs[: len(operands)], lambda n: n if isinstance(n, int) else tile[0], *xs[len(operands) :])

    return per_frame(b, eqn, [*operands, *loops], apply)


class _Exists(Op):
    eager = False

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        shape = value.tile_shape(spans)
        return Tile([Grid(frame.exists(value.shape, spans), shape)], lambda grid: jnp.broadcast_to(grid != 0, shape))


@rule("scan", "Streams over time, forwards. Over layers or within a frame it streams if its body does.")
def _scan(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    if not isinstance(length := eqn.params["length"], int):
        return scan_over_time(b, eqn, operands)
    if (results := _whole(b, eqn, operands)) is not None:
        return results
    consts, carry, xs = scan_parts(eqn, operands)
    rows = {}
    for k in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        results = b.translate(eqn.params["jaxpr"], [*consts, *carry, *(movement.item(b, x, 0, k) for x in xs)])
        carry, rows[k] = results[: len(carry)], results[len(carry) :]
    return carry + [movement.stack(b, column, 0) for column in zip(*map(rows.get, range(length)), strict=True)]


@rule("cond", "Streams if every branch does. The delay is that of the slowest branch, whichever is taken.")
def _cond(b: Builder, eqn: Eqn, which: Value, *operands: Value) -> list[Value]:
    branches = eqn.params["branches"]
    if isinstance(which.meaning.form, int):
        return b.translate(branches[which.meaning.form], operands)
    if (results := _whole(b, eqn, [which, *operands])) is not None:
        return results

    def entering(k: int, x: Value) -> Value:
        """A branch that is not taken must add nothing to the gradient, not even NaN."""
        if not meaning.is_float(x.dtype):
            return x
        gated = b.pointwise(lambda x, which: jnp.where(which == k, x, lax.stop_gradient(x)), x, which)
        gated.meaning = x.meaning
        return gated

    rows = [b.translate(graph, [entering(k, x) for x in operands]) for k, graph in enumerate(branches)]
    return [pointwise.select(b, which, cases) for cases in zip(*rows, strict=True)]


@rule("while", "Streams if it works frame by frame, as under vmap. Over time, write it as a scan.")
def _while(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    if (results := _whole(b, eqn, operands)) is not None:
        return results
    raise b.refusal(
        "a while loop that mixes frames may reach any of them.",
        Reason.NO_RULE,
        "Use lax.scan over time, or a loop with a fixed number of rounds.",
    )


@rule(
    "custom_jvp_call custom_vjp_call",
    "Streams. The derivative is kept if the call works frame by frame; if it crosses time, its gradient is refused.",
)
def _custom_derivative(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    if (results := _whole(b, eqn, operands)) is not None:
        return results
    if not _compat.is_jax_function(eqn.original.params["call_jaxpr"]):  # JAX's own, like softmax, agree with autodiff
        refuse = _without_gradient(eqn)
        operands = tuple(pointwise.through(b, refuse, x) if meaning.is_float(x.dtype) else x for x in operands)
    return b.translate(eqn.params["call_jaxpr"], operands)


def _without_gradient(eqn: Eqn) -> Callable[[Any], Any]:
    def refuse(*_: Any) -> Any:
        raise PulsifyError(
            "this function has its own derivative and mixes frames, so that derivative cannot be applied per pulse.",
            Reason.GRADIENT,
            [eqn.line],
            "Put the custom derivative on the part that works frame by frame, or differentiate the offline function.",
        )

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity


@rule("custom_linear_solve", "Streams with one system per frame.")
def _linear_solve(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    lengths = eqn.params["const_lengths"]
    solve = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return b.translate(eqn.params["jaxprs"].solve, [*solve, *operands[sum(lengths) :]])
