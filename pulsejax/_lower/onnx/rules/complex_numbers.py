"""Primitives on complex arrays, part by part."""

import functools

import numpy as np

from pulsejax._lower.flat.complex_numbers import LINEAR, POINTWISE, bilinear, for_each_part, formula
from pulsejax._lower.flat.expressions import BOOL
from pulsejax._lower.flat.graphs import part_dtype, rule
from pulsejax._lower.onnx.builder import Builder
from pulsejax._lower.onnx.elements import applied, converted, map_all, mapped
from pulsejax._lower.onnx.translate import COMPLEX, Parts, flat, real_results
from pulsejax._trace.graph import Eqn


def _both(b: Builder, x: Parts, dtype: np.dtype) -> Parts:
    """The real and the imaginary part, in `dtype`."""
    x = tuple(converted(b, part, dtype) for part in x)
    return x if len(x) == 2 else (x[0], b.full(x[0], 0))


@rule(COMPLEX, LINEAR)
def _by_part(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    real, imaginary = for_each_part(eqn)
    return list(
        zip(real_results(b, real, [x[0] for x in args]), real_results(b, imaginary, [x[-1] for x in args]), strict=True)
    )


@rule(COMPLEX, "dot_general conv_general_dilated")
def _product(b: Builder, eqn: Eqn, x: Parts, y: Parts) -> list[Parts]:
    z = bilinear(functools.partial(applied, b), lambda p, q: real_results(b, eqn, [p, q])[0], x, y)
    return [_both(b, z, z[0].dtype)]


@rule(COMPLEX, "complex conj convert_element_type imag real")
def _regroup(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    x, dtype = tuple(flat(b, args)), eqn.outputs[0].dtype
    if dtype == BOOL:
        return [(mapped(b, lambda p, q: p.ne(0) | q.ne(0), *x),)]
    x = map_all(b, lambda p, q: (p, -q if eqn.name == "conj" else q), *_both(b, x, part_dtype(dtype)))
    if dtype.kind == "c":
        return [x]
    return [x[1:] if eqn.name == "imag" else x[:1]]


@rule(COMPLEX, POINTWISE)
def _pointwise(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    return [map_all(b, formula(eqn), *flat(b, [_both(b, x, args[0][0].dtype) for x in args]))]
