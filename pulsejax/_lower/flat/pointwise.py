"""What each pointwise primitive computes for one element of real arrays."""

import numpy as np
from jax import lax

from pulsejax._lower.flat import arithmetic
from pulsejax._lower.flat.expressions import BOOL, Const, Expr, apply, where
from pulsejax._trace.graph import Eqn

NAMES = " ".join([*arithmetic.OPERATIONS, "integer_pow round select_if_vmap select_n"])


def formula(eqn: Eqn, *xs: Expr) -> Expr:
    match eqn.name:
        case "mul" | "pow":  # a product may ask for a wider result, and a power may have a whole exponent
            return apply(eqn.name, *(x.to(eqn.outputs[0].dtype) for x in xs))
        case "div":
            return _quotient(*xs)
        case "integer_pow":
            return arithmetic.integer_power(xs[0], eqn.params["y"])
        case "round":
            is_even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
            return apply("roundeven" if is_even else "round_away", *xs)
        case "select_if_vmap":
            return where(*xs)
        case "select_n":
            return _chosen(*xs)
    return apply(eqn.name, *(x.to(xs[0].dtype) for x in xs))


def _quotient(x: Expr, y: Expr) -> Expr:
    if not (isinstance(y, Const) and y.dtype.kind == "f" and y.dtype.itemsize > 2):
        return x / y
    with np.errstate(all="ignore"):  # as XLA does, which matters to a floor or a round of the result
        return x * float(1 / y.dtype.type(y.value))


def _chosen(which: Expr, result: Expr, *others: Expr) -> Expr:
    for k, case in enumerate(others, 1):
        result = where(which if which.dtype == BOOL else which >= k, case, result)
    return result
