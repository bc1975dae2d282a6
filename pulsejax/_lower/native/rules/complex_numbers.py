"""Primitives on complex arrays, part by part."""

import numpy as np

from pulsejax._lower.flat.arithmetic import supports
from pulsejax._lower.flat.complex_numbers import LINEAR, POINTWISE, bilinear, for_each_part, formula
from pulsejax._lower.flat.expressions import BOOL
from pulsejax._lower.flat.graphs import Unsupported, part_dtype, rule
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.rules.control import flat
from pulsejax._lower.native.translate import COMPLEX, Parts, real_results
from pulsejax._lower.native.views import constant
from pulsejax._trace.graph import Eqn


def with_imaginary(x: Parts) -> Parts:
    return x if len(x) == 2 else (x[0], constant(0, x[0].dtype).broadcast(x[0].shape))


@rule(COMPLEX, LINEAR)
def _linear(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    parts = [real_results(b, own, [x[k % len(x)] for x in args]) for k, own in enumerate(for_each_part(eqn))]
    return list(zip(*parts, strict=True))


@rule(COMPLEX, "dot_general conv_general_dilated")
def _product(b: Builder, eqn: Eqn, x: Parts, y: Parts) -> list[Parts]:
    return [with_imaginary(bilinear(b.apply, lambda p, q: real_results(b, eqn, [p, q])[0], x, y))]


@rule(COMPLEX, "complex real imag conj")
def _regroup(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    shape = np.broadcast_shapes(*(x[0].shape for x in args))
    real, imaginary = (x.broadcast(shape) for x in with_imaginary(tuple(flat(args))))
    if eqn.name == "conj":
        return [(real, b.apply("neg", imaginary))]
    return [{"complex": (real, imaginary), "real": (real,), "imag": (imaginary,)}[eqn.name]]


@rule(COMPLEX, "convert_element_type")
def _convert(b: Builder, eqn: Eqn, x: Parts) -> list[Parts]:
    dtype = eqn.outputs[0].dtype
    if dtype == BOOL:
        return [(b.map(lambda p, q: p.ne(0) | q.ne(0), *x),)]
    parts = tuple(b.convert(part, part_dtype(dtype)) for part in x)
    return [with_imaginary(parts) if dtype.kind == "c" else parts[:1]]


@rule(COMPLEX, POINTWISE)
def _pointwise(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    dtype = args[0][0].dtype
    if eqn.name in ("exp", "expm1", "log", "pow") and not supports("sin", dtype):
        raise Unsupported(f"{eqn.name} on {eqn.inputs[0].dtype}", eqn)
    return [b.map_all(formula(eqn), *flat(with_imaginary(tuple(b.convert(part, dtype) for part in x)) for x in args))]
