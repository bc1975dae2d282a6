"""A scan whose body is a GRU's cell, however it is spelled, as the GRU operator. A small Scan is many times slower.

With its sigmoids and its tanh cut out, the body is a polynomial. Its derivatives at zero give the only weights that
could make it a GRU, and two polynomials that agree at random points, small and large, are the same.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._define.arrays import Array
from pulsejax._lower.flat.expressions import FLOAT32
from pulsejax._lower.flat.graphs import shape_of
from pulsejax._lower.onnx.builder import Builder, Tensor, blank
from pulsejax._lower.onnx.translate import Value, parts
from pulsejax._trace.graph import Eqn, Graph, follows_from, subgraph
from pulsejax._trace.run import run_graph, scan_parts

_POLYNOMIAL = """add add_any broadcast_in_dim concatenate dot_general mul neg reshape slice split squeeze sub transpose
    unstack""".split()
_LARGEST_DERIVATIVE = 2**22  # elements. With more, a round of Scan costs little beside its products.


class Weights(NamedTuple):
    """For the update gate, the reset gate and the candidate, side by side on the last axis."""

    of_input: Any
    of_state: Any
    bias: Any
    reset_bias: Any  # what the reset gate scales beside the state's product


class _Cell:
    """The body as a function of the state, the input, the gates' values and the candidate's."""

    def __init__(self, body: Graph, consts: Sequence[Array], gates: list[Eqn], candidate: Eqn) -> None:
        cut = [*gates, candidate]
        inputs, outputs = [*body.inputs, *(e.outputs[0] for e in cut)], [*(e.inputs[0] for e in cut), body.outputs[0]]
        self._graph, self._consts = subgraph(inputs, body.eqns, outputs), consts
        *self.rows, self.size = shape_of(body.outputs[0])
        self.depth, self._count = shape_of(body.inputs[-1])[-1], len(gates)

    def __call__(self, *values: Any) -> tuple[Any, Any]:
        """What goes into both sigmoids and into the tanh, and the new state."""
        h, x, gates, candidate = (jnp.broadcast_to(y, (*self.rows, y.shape[-1])) for y in values)
        *inner, new = run_graph(self._graph, [*self._consts, h, x, *jnp.split(gates, self._count, -1), candidate])
        return jnp.concatenate(inner, -1), new

    def match(self, is_reset_first: bool) -> tuple[Weights, Any]:
        """The weights, and whether they fit a state that keeps the update gate's share, or the rest."""
        n, (h, x) = self.size, (jnp.zeros(size, FLOAT32) for size in (self.size, self.depth))
        in_order = np.arange(3 * n).reshape(3, n)[[1, 0, 2] if is_reset_first else [0, 1, 2]].ravel()

        def inner(h: Any, x: Any, gate: Any) -> Any:
            return self(h, x, jnp.full(2 * n, gate), h)[0].reshape(-1, 3 * n)[0, in_order]

        zero, one = np.float32(0), np.float32(1)
        w = Weights(
            jax.jacfwd(inner, 1)(h, x, zero).T,
            jax.jacfwd(inner, 0)(h, x, one).T,
            inner(h, x, zero),
            jax.jacfwd(inner, 2)(h, x, zero),
        )
        return w, jnp.stack([self._fits(w, in_order, scale) for scale in (1.0, 1e3)]).all(0)

    def _fits(self, w: Weights, in_order: np.ndarray, scale: float) -> Any:
        rng, n = np.random.default_rng(0), self.size
        h, x, gates, c = (scale * rng.normal(size=(*self.rows, k)).astype(FLOAT32) for k in (n, self.depth, 2 * n, n))
        (inner, new), (update, reset) = self(h, x, gates, c), np.split(gates[..., in_order[: 2 * n]], 2, -1)
        factor = np.concatenate([np.ones_like(gates), reset], -1)

        def model(w: Weights, h: Any, x: Any, factor: Any) -> Any:
            return x @ w.of_input + w.bias + factor * (h @ w.of_state + w.reset_bias)

        def is_close(found: Any, wanted: Any, size: Any) -> Any:
            return (abs(found - wanted) <= 2e-6 * size).all()

        size = model(*jax.tree.map(abs, (w, h, x, factor)))
        kept = [is_close(new, z * h + (1 - z) * c, (abs(z) + 1) * (abs(h) + abs(c))) for z in (update, 1 - update)]
        return is_close(inner[..., in_order], model(w, h, x, factor), size) & jnp.stack(kept)


def _cell(eqn: Eqn, args: Sequence[Value]) -> _Cell | None:
    body, (consts, starts, xs) = eqn.params["jaxpr"], scan_parts(eqn, args)
    if (len(starts), len(xs), len(set(body.outputs))) != (1, 1, 1) or any(isinstance(x, tuple) for x in consts):
        return None
    h, x = body.inputs[-2:]
    fixed = set(follows_from(body.inputs[:-2], body.eqns))
    moving = [e for e in body.eqns if e not in fixed]
    gates, tanhs = ([e for e in moving if e.name == name] for name in ("logistic", "tanh"))
    if any(e.name not in (*_POLYNOMIAL, "logistic", "tanh") or e.outputs[0].dtype != FLOAT32 for e in moving):
        return None
    if not (h.shape and x.shape) or h.shape[:-1] != x.shape[:-1] or [e.outputs[0].shape for e in tanhs] != [h.shape]:
        return None
    *rows, n = shape_of(h)
    is_small = math.prod(rows) * 3 * n * max(n, shape_of(x)[-1]) <= _LARGEST_DERIVATIVE
    has_gates = [e.outputs[0].shape for e in gates] in ([h.shape] * 2, [(*rows, 2 * n)])
    return _Cell(body, consts, gates, tanhs[0]) if is_small and has_gates else None


def _weights(cell: _Cell) -> Weights | None:
    with jax.core.eval_context(), jax.default_matmul_precision("highest"):
        matches = jax.device_get(jax.jit(lambda: [cell.match(is_reset_first) for is_reset_first in (False, True)])())
    for (w, fits), sign in itertools.product(matches, (1, -1)):
        if fits[0 if sign == 1 else 1]:
            signs = np.repeat(np.array([sign, 1, 1], FLOAT32), cell.size)  # 1 - sigmoid(x) is sigmoid(-x)
            return Weights(*(signs * x for x in w))
    return None


def as_operator(b: Builder, eqn: Eqn, args: Sequence[Value]) -> list[Value] | None:
    """The scan's results, or None if it is no GRU."""
    if b.assumed_finite is None or (cell := _cell(eqn, args)) is None or (w := _weights(cell)) is None:
        return None
    length, rows, (h,), (x,) = eqn.params["length"], math.prod(cell.rows), parts(b, args[-2]), parts(b, args[-1])
    b.assumed_finite += [
        y.before("Reshape") for y in (h, x) if y.values is None
    ]  # ONNX Runtime's turns NaN into a number
    arrays = w.of_input.T, w.of_state.T, np.concatenate([w.bias, w.reset_bias])
    inputs: list[Tensor | None] = [b.reshape(x, (length, rows, cell.depth)), *(b.constant(y[None]) for y in arrays)]
    inputs += [None, b.reshape(h, (1, rows, cell.size))]
    outputs = [blank(FLOAT32, (length, 1, rows, cell.size)), blank(FLOAT32, (1, rows, cell.size))]
    direction = "reverse" if eqn.params["reverse"] else "forward"
    every, last = b.node("GRU", inputs, outputs, hidden_size=cell.size, direction=direction, linear_before_reset=1)
    states = b.reshape(last if length == 1 else every, (length, *h.shape))
    return [(b.reshape(last, h.shape),), *[(states,)] * (len(eqn.outputs) - 1)]
