"""A graph to nodes, by a table of rules. What follows from constants alone is computed here."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._define.arrays import Array
from pulsejax._lower.flat.graphs import Unsupported, check_supported, graph_of, is_supported, shape_of
from pulsejax._lower.onnx.builder import Builder, Tensor
from pulsejax._trace.graph import Eqn, Graph, Var
from pulsejax._trace.run import rebind

Parts = tuple[Tensor, ...]  # one array: itself, or its real and imaginary parts
Value = Parts | Array  # an array is a constant

REAL: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {}  # rule(builder, eqn, *tensors)
COMPLEX: dict[str, Callable[..., Sequence[Parts]]] = {}  # rule(builder, eqn, *parts), if any array is complex
GENERAL: dict[str, Callable[..., Sequence[Value]]] = {}  # rule(builder, eqn, *values), for any dtype


def parts(b: Builder, x: Value) -> Parts:
    if isinstance(x, tuple):
        return x
    check_supported(x.dtype)
    array = np.asarray(x)
    return tuple(map(b.constant, (array.real, array.imag) if array.dtype.kind == "c" else (array,)))


def flat(b: Builder, values: Sequence[Value]) -> list[Tensor]:
    return [part for x in values for part in parts(b, x)]


def translate(b: Builder, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    known: dict[Var, Value] = dict(zip(graph.inputs, inputs, strict=True))

    def read(x: Var) -> Value:
        if 0 in x.shape and is_supported(x.dtype):
            return np.zeros(shape_of(x), x.dtype)
        return known.get(x, x.constant)

    for eqn in graph.eqns:
        if not all(0 in x.shape for x in eqn.outputs):
            try:
                known.update(zip(eqn.outputs, _results(b, eqn, [read(x) for x in eqn.inputs]), strict=True))
            except Unsupported as error:
                raise Unsupported(error.what, error.eqn or eqn) from None
    return [read(x) for x in graph.outputs]


def call(b: Builder, fn: Callable[..., Sequence[Any]], *xs: Tensor) -> list[Tensor]:
    """A function of real arrays, written in JAX."""
    return flat(b, translate(b, graph_of(fn, xs), [(x,) for x in xs]))


def _results(b: Builder, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
    if not any(isinstance(x, tuple) for x in args):
        return _folded(eqn, args)
    if eqn.name in GENERAL:
        return GENERAL[eqn.name](b, eqn, *args)
    dtypes = [x.dtype for x in (*eqn.inputs, *eqn.outputs)]
    if unknown := [dtype for dtype in dtypes if not is_supported(dtype)]:
        raise Unsupported(f"{eqn.name} on {unknown[0]}")
    if any(dtype.kind == "c" for dtype in dtypes):
        if eqn.name not in COMPLEX:
            raise Unsupported(f"{eqn.name} on complex numbers")
        return COMPLEX[eqn.name](b, eqn, *(parts(b, x) for x in args))
    if eqn.name not in REAL:
        raise Unsupported(eqn.name)
    return [(x,) for x in real_results(b, eqn, flat(b, args))]


def real_results(b: Builder, eqn: Eqn, args: Sequence[Tensor]) -> Sequence[Tensor]:
    results = REAL[eqn.name](b, eqn, *args)
    return [results] if isinstance(results, Tensor) else results


def _folded(eqn: Eqn, args: Sequence[Any]) -> list[Value]:
    """NumPy makes the views, so that no weight is copied and no broadcast is written out."""
    if eqn.name in ("broadcast_in_dim", "reshape", "squeeze", "transpose") and is_supported(args[0].dtype):
        x, shape = np.asarray(args[0]), shape_of(eqn.outputs[0])
        if eqn.name == "transpose":
            return [x.transpose(eqn.params["permutation"])]
        if eqn.name == "broadcast_in_dim":
            sizes = dict(zip(eqn.params["broadcast_dimensions"], x.shape, strict=True))
            return [np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)]
        if eqn.name == "squeeze" or eqn.params["dimensions"] is None:
            return [x.reshape(shape)]
    with jax.core.eval_context():
        return rebind(eqn, args)
