"""A graph to steps, by a table of rules."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._lower.flat.graphs import Unsupported, check_supported, is_supported, part_count, part_dtype, shape_of
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.stock import Weight
from pulsejax._lower.native.views import Buffer, View, constant, dense
from pulsejax._trace.graph import Eqn, Graph, Var

Parts = tuple[View, ...]  # one array: itself, or its real and imaginary parts

REAL: dict[str, Callable[..., View | Sequence[View]]] = {}  # rule(builder, eqn, *views)
COMPLEX: dict[str, Callable[..., Sequence[Parts]]] = {}  # rule(builder, eqn, *parts), if any array is complex
GENERAL: dict[str, Callable[..., Sequence[Parts]]] = {}  # the same, for any dtype


def parts_of(buffer: Buffer, x: Var, order: Sequence[int] | None = None) -> Parts:
    """An array as NumPy stores it, with complex parts side by side."""
    count = part_count(x.dtype)
    return tuple(dense(buffer, shape_of(x), order, count)._replace(offset=k) for k in range(count))


def constant_parts(x: Var, values: Any) -> Parts:
    check_supported(x.dtype)
    if isinstance(values, Weight):
        dtype = part_dtype(x.dtype)
        return parts_of(Buffer(dtype, math.prod(values.shape) * x.dtype.itemsize // dtype.itemsize, values), x)
    array = np.asarray(jax.device_get(values), x.dtype, order="C")
    return parts_of(constant(array.reshape(-1).view(part_dtype(x.dtype))).buffer, x)


def translate(b: Builder, graph: Graph, inputs: Sequence[Parts]) -> list[Parts]:
    known: dict[Var, Parts] = dict(zip(graph.inputs, inputs, strict=True))

    def read(x: Var) -> Parts:
        if x not in known:
            known[x] = constant_parts(x, x.constant)
        return known[x]

    for eqn in graph.eqns:
        if unknown := [x.dtype for x in (*eqn.inputs, *eqn.outputs) if not is_supported(x.dtype)]:
            raise Unsupported(f"{eqn.name} on {unknown[0]}", eqn)
        b.origin = eqn
        known.update(zip(eqn.outputs, _results(b, eqn, [read(x) for x in eqn.inputs]), strict=True))
    return [read(x) for x in graph.outputs]


def _results(b: Builder, eqn: Eqn, args: list[Parts]) -> Sequence[Parts]:
    if all(0 in x.shape for x in eqn.outputs):
        return [constant_parts(x, np.zeros(shape_of(x), x.dtype)) for x in eqn.outputs]
    if eqn.name in GENERAL:
        return GENERAL[eqn.name](b, eqn, *args)
    if any(x.dtype.kind == "c" for x in (*eqn.inputs, *eqn.outputs)):
        if eqn.name not in COMPLEX:
            raise Unsupported(f"{eqn.name} on complex numbers", eqn)
        return COMPLEX[eqn.name](b, eqn, *args)
    if eqn.name not in REAL:
        raise Unsupported(eqn.name, eqn)
    return [(x,) for x in real_results(b, eqn, [x for (x,) in args])]


def real_results(b: Builder, eqn: Eqn, args: Sequence[View]) -> Sequence[View]:
    results = REAL[eqn.name](b, eqn, *args)
    return [results] if isinstance(results, View) else results
