"""Primitives that work element by element."""

import functools
from collections.abc import Sequence

import numpy as np

from pulsejax._lower.flat import arithmetic, pointwise
from pulsejax._lower.flat.expressions import FLOAT32, Expr, where
from pulsejax._lower.flat.graphs import Unsupported, rule
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.translate import REAL
from pulsejax._lower.native.views import View, constant
from pulsejax._trace.graph import Eqn


@rule(REAL, pointwise.NAMES)
def _operation(b: Builder, eqn: Eqn, *args: View) -> Sequence[View]:
    if not arithmetic.supports(eqn.name, args[0].dtype):
        raise Unsupported(f"{eqn.name} on {args[0].dtype}", eqn)
    return b.map_all(functools.partial(pointwise.formula, eqn), *args)


@rule(REAL, "convert_element_type")
def _convert(b: Builder, eqn: Eqn, x: View) -> View:
    return b.convert(x, eqn.outputs[0].dtype)


@rule(REAL, "bitcast_convert_type")
def _bitcast(b: Builder, eqn: Eqn, x: View) -> View:
    dtype = eqn.outputs[0].dtype
    old, new = np.dtype(f"u{x.dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    if old == new:
        return b.map(lambda x: x.viewed(dtype), x)
    small, large = sorted([old, new], key=lambda kind: kind.itemsize)
    shifts = constant(range(0, 8 * large.itemsize, 8 * small.itemsize), large)
    if new == large:
        joined = b.reduce("or", lambda x, shift: x.viewed(old).to(new) << shift, [x, shifts], 1)
        return b.map(lambda x: x.viewed(dtype), joined)
    return b.map(lambda x, shift: (x.viewed(old) >> shift).to(new).viewed(dtype), b.reshape(x, (*x.shape, 1)), shifts)


@rule(REAL, "reduce_precision")
def _reduce_precision(b: Builder, eqn: Eqn, x: View) -> View:
    if x.dtype != FLOAT32:
        raise Unsupported(f"reduce_precision on {x.dtype}", eqn)
    dropped, bias = 23 - eqn.params["mantissa_bits"], 2 ** (eqn.params["exponent_bits"] - 1) - 1

    def rounded(x: Expr) -> Expr:
        bits = x.bits
        if dropped > 0:
            bits = (bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) & -(2**dropped)
        if bias < 127:
            exponent, sign = ((bits >> 23) & 0xFF) - 127, bits & -(2**31)
            bits = where(exponent > bias, sign | 0x7F800000, where(exponent <= -bias, sign, bits))
        return where(x.ne(x), x, bits.viewed(FLOAT32))

    return b.map(rounded, x)
