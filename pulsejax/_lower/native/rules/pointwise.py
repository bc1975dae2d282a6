"""Primitives that work element by element."""

import numpy as np
from jax import lax

from pulsejax._lower.native import arithmetic
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.expressions import BOOL, FLOAT32, Const, Expr, apply, where
from pulsejax._lower.native.translate import REAL, Unsupported, rule
from pulsejax._lower.native.views import View, constant
from pulsejax._trace.graph import Eqn


@rule(REAL, " ".join(arithmetic.OPERATIONS))
def _operation(b: Builder, eqn: Eqn, *args: View) -> View:
    # A product may ask for a wider result, and a power may have a whole exponent.
    dtype = eqn.outputs[0].dtype if eqn.name in ("mul", "pow") else args[0].dtype
    if not arithmetic.supports(eqn.name, dtype):
        raise Unsupported(f"{eqn.name} on {dtype}", eqn)
    return b.map(lambda *xs: apply(eqn.name, *(x.to(dtype) for x in xs)), *args)


@rule(REAL, "div")
def _div(b: Builder, eqn: Eqn, x: View, y: View) -> View:
    def quotient(x: Expr, y: Expr) -> Expr:
        if not (isinstance(y, Const) and y.dtype.kind == "f" and y.dtype.itemsize > 2):
            return x / y
        with np.errstate(all="ignore"):  # as XLA does, which matters to a floor or a round of the result
            return x * float(1 / y.dtype.type(y.value))

    return b.map(quotient, x, y)


@rule(REAL, "integer_pow")
def _integer_pow(b: Builder, eqn: Eqn, x: View) -> View:
    return b.map(lambda x: arithmetic.integer_power(x, eqn.params["y"]), x)


@rule(REAL, "round")
def _round(b: Builder, eqn: Eqn, x: View) -> View:
    is_even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return b.apply("roundeven" if is_even else "round_away", x)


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


@rule(REAL, "select_n select_if_vmap")
def _select(b: Builder, eqn: Eqn, *args: View) -> View:
    def chosen(which: Expr, *cases: Expr) -> Expr:
        if eqn.name == "select_if_vmap":
            return where(which, *cases)
        result = cases[0]
        for k, case in enumerate(cases[1:], 1):
            result = where(which if which.dtype == BOOL else which >= k, case, result)
        return result

    return b.map(chosen, *args)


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
