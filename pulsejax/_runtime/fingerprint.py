"""What tells one model's state from another's. It holds no file names or line numbers, and nothing of the lowering."""

import enum
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._index.describe import Pattern
from pulsejax._index.expr import Expr
from pulsejax._plan.constants import evaluate_constants
from pulsejax._plan.ops import Argument, Literal
from pulsejax._runtime.planned import Planned
from pulsejax._trace.graph import Graph, param_leaves
from pulsejax._version import __version__

# JAX versions spell the same function with different data movement, but with these the same.
_ARITHMETIC = frozenset(
    """abs argmax argmin conv_general_dilated cos cummax cummin cumsum dot_general erf exp fft log logistic reduce_max
    reduce_min reduce_window_max reduce_window_sum rsqrt scan sin sort sqrt tanh top_k""".split()
)

MEANINGS = {
    "inputs": "other inputs or another pulse",
    "state": "other delays or buffers",
    "weights": "other weights",
    "operations": "other operations",
}


def fingerprint(planned: Planned, weights: Sequence[Any]) -> dict[str, str]:
    """Digests by name. Two fingerprints are compared on the names that they share."""
    plan = planned.plan
    ports = [(port.axis, port.unit * plan.pulse, port.shape, port.dtype.name) for port in planned.signature.ports]
    outputs = [(out.axis, out.rate, out.delay) for out in planned.outputs]
    buffers = [
        (kept.kind, plan.delays.rate(kept.value), plan.delays.delay[kept.value], x.shape, x.dtype.name)
        for kept, shapes in plan.state_shapes.items()
        for x in jax.tree.leaves(shapes)
    ]
    stored = [x for x in plan.values if not x.timed and (isinstance(x.op, Argument) or _is_weight(x.op))]
    versions = f"JAX {jax.__version__}, pulsejax {__version__}"
    return {
        "inputs": _digest(ports),
        "state": _digest([*outputs, *buffers]),
        "weights": _digest(evaluate_constants(stored, weights)),
        "operations": _digest(sorted({eqn.name for eqn in planned.graph.walk()} & _ARITHMETIC)),
        f"program under {versions}": _digest(_spelled_out(planned.graph)),
    }


def _is_weight(op: Any) -> bool:
    return isinstance(op, Literal) and op.array.size > 1 and jnp.issubdtype(op.array.dtype, jnp.inexact)


def _spelled_out(graph: Graph) -> Iterator[Any]:
    numbers: dict[Any, int] = {}
    for eqn in graph.walk():
        params = [(key, list(param_leaves(p, (int, float, Expr, enum.Enum)))) for key, p in sorted(eqn.params.items())]
        yield eqn.name, params, [numbers.setdefault(v, len(numbers)) for v in (*eqn.inputs, *eqn.outputs)]
    yield [numbers.get(v) for v in graph.outputs]
    for v in graph.constants():
        if isinstance(v.constant, Pattern):
            yield from v.constant
        elif not _is_weight(Literal(v.constant)):
            yield v.constant


def _digest(items: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        if isinstance(item, (np.ndarray, jax.Array)):
            digest.update(repr(item.shape).encode())
            digest.update(as_bytes(item).data)
        else:
            digest.update(repr(item).encode())
    return digest.hexdigest()


def as_bytes(x: Any) -> np.ndarray:
    x = jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)
