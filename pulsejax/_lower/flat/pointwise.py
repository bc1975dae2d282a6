"""What each pointwise primitive computes for one element of real arrays."""

from collections.abc import Sequence

import numpy as np
from jax import lax

from pulsejax._lower.flat import arithmetic
from pulsejax._lower.flat.expressions import BOOL, Const, Expr, apply, where
from pulsejax._trace.graph import Eqn

NAMES = " ".join([*arithmetic.OPERATIONS, "integer_pow round select_if_vmap select_n threefry2x32"])
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def formula(eqn: Eqn, *xs: Expr) -> Sequence[Expr]:
    """One for each result."""
    return _threefry(*xs) if eqn.name == "threefry2x32" else [_single(eqn, *xs)]


def _single(eqn: Eqn, *xs: Expr) -> Expr:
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


def _threefry(first: Expr, second: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Salmon and others' hash of the counter `x`, `y` under a key, in 20 rounds."""
    key = first, second, first ^ second ^ 0x1BD11BDA
    x, y = x + key[0], y + key[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x += y
            y = ((y << bits) | (y >> (32 - bits))) ^ x
        x, y = x + key[group % 3], y + key[(group + 1) % 3] + group
    return x, y
