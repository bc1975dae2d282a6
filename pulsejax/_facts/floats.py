"""Floats that are made from positions: a fraction of an integer expression, and a bound on how far rounding strays.

The user's float arithmetic runs as written. A ramp only says which integers a cast or a comparison of it can give.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from pulsejax._facts.integers import ARITHMETIC, COMPARISONS, own_cell
from pulsejax._facts.scope import Scope
from pulsejax._index import expr
from pulsejax._index.coords import Shape, T
from pulsejax._index.expr import INF, Expr, Size, combine, ge, lt, mentions, select, substitute, within
from pulsejax._index.intervals import INT32
from pulsejax._index.polynomial import exact_ratio
from pulsejax._index.solve import possible
from pulsejax._ir.values import Case, Ramp, Value
from pulsejax._trace.domain import Limit

ROUNDS = Limit("Past that, float positions round too coarsely to name a frame.", None, "Compute them with integers.")
_LARGEST_DENOMINATOR = 1024
_USEFUL_LENGTH = 2**17  # a wider margin for rounding costs delay, so it is taken only to reach this


def has_ramps(dtype: Any) -> bool:
    return dtype in (np.float32, np.float64)


def _rounded(form: Size, scale: int, error: Any, shape: Shape, dtype: Any, scope: Scope, roundings: int = 1) -> Ramp:
    """The float nearest to a number that is within `error` of `form / scale`."""
    if isinstance(form, Expr):
        common = math.gcd(scale, form.const, *(c for _, c in form.terms))
        form = combine([(expr.of_atom(atom), c // common) for atom, c in form.terms], form.const // common)
    else:
        common = math.gcd(scale, form)
        form //= common
    scale //= common
    sizes, unit = scope.magnitudes(form, shape), float(np.finfo(dtype).eps) / 2
    is_held = (error == 0) & (sizes * unit <= 1) & (scale & (scale - 1) == 0) & (roundings == 1)
    error = np.where(is_held, 0, error + roundings * unit * (sizes / scale + error))
    return Ramp(form, scale, np.maximum.accumulate(np.where(np.isnan(error), INF, error)))


def of_integers(form: Size, shape: Shape, dtype: Any, scope: Scope, divisor: int = 1) -> Ramp:
    ramp = _rounded(form, 1, 0, shape, dtype, scope)
    return _rounded(form, divisor, ramp.error / divisor, shape, dtype, scope, _roundings_to_divide_by(divisor))


def of_number(number: float, dtype: Any, scope: Scope) -> Ramp | None:
    if not (has_ramps(dtype) and abs(number) < 2**53):
        return None
    guesses = [Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)]
    guesses += [Fraction(1, round(1 / number))] if 2**-20 < abs(number) < 1 else []
    for near in guesses:
        if np.asarray(float(near), dtype) == number:
            return Ramp(
                near.numerator, near.denominator, np.full(len(scope.rungs), float(abs(near - Fraction(number))))
            )
    return None


def exact_length(ramp: Ramp, scope: Scope) -> float:
    return scope.last_length(ramp.error == 0)


def infer(name: str, ramps: Sequence[Ramp], result: Value, scope: Scope) -> Ramp | None:
    """The result of a pointwise primitive, in the result's coordinates as its operands are."""
    shape, dtype = result.shape, result.dtype
    if name == "convert_element_type":
        return _rounded(*ramps[0], shape, dtype, scope)
    if name in ("floor", "ceil"):
        return _whole_ramp(name, ramps[0], result, scope)
    if name in ARITHMETIC:
        form, scale, error = _exactly(name, ramps)
        return _rounded(form, scale, error, shape, dtype, scope) if name in ("add", "sub") else Ramp(form, scale, error)
    if name not in ("mul", "div"):
        return None
    a, b = ramps
    with np.errstate(all="ignore"):
        if name == "mul":
            size_a, size_b = (scope.magnitudes(x.form, shape) / x.scale for x in ramps)
            error = _times(size_a + a.error, b.error) + _times(size_b, a.error)
            return _rounded(a.form * b.form, a.scale * b.scale, error, shape, dtype, scope)
        if (ratio := _ratio(a.form * b.scale, b.form, scope)) is None:
            return None
        form, scale = ratio[0], ratio[1] * a.scale
        lo, hi = scope.intervals(b.form, shape)
        smallest = np.maximum(np.maximum(lo, -hi) / b.scale - b.error, 0)
        error = (a.error + _times(scope.magnitudes(form, shape) / scale, b.error)) / smallest
    return _rounded(form, scale, error, shape, dtype, scope, _roundings_to_divide_by(b.form))


def _ratio(e: Size, divisor: Size, scope: Scope) -> tuple[Size, int] | None:
    """`T / (T // 3)` is exact too, where T is a multiple of 3."""
    domain, blocks = scope.domain, expr.unbounded("blocks", 0)
    if (ratio := exact_ratio(e, divisor)) is not None or len(domain.remainders) > 1:
        return ratio
    ratio = exact_ratio(*(substitute(x, {T: domain.modulus * blocks + domain.remainders[0]}) for x in (e, divisor)))
    return None if ratio is None or mentions(ratio[0], blocks) else ratio


def _roundings_to_divide_by(divisor: Size) -> int:
    """XLA may multiply by a reciprocal, which only a power of two has exactly."""
    return 1 if isinstance(divisor, int) and abs(divisor).bit_count() == 1 else 2


def _times(size: np.ndarray, error: np.ndarray) -> np.ndarray:
    return np.where(error == 0, 0, size * error)


def _exactly(name: str, ramps: Sequence[Ramp]) -> Ramp:
    """Before the result is rounded."""
    scale = math.lcm(*(x.scale for x in ramps))
    form = ARITHMETIC[name](*(x.form * (scale // x.scale) for x in ramps))
    errors = [x.error for x in ramps]
    return Ramp(form, scale, np.sum(errors, 0) if name in ("add", "sub") else np.max(errors, 0))


def margin_of(ramp: Ramp, scope: Scope) -> tuple[int, float]:
    """A number of steps of `1 / scale` that rounding stays under, 0 if there is none, and the length up to which."""
    useful = min(scope.horizon, _USEFUL_LENGTH)
    if (length := exact_length(ramp, scope)) >= useful:
        return 0, length
    steps = ramp.error[min(int(np.searchsorted(scope.rungs, useful)), len(ramp.error) - 1)] * ramp.scale
    margin = int(min(steps, ramp.scale // 2)) + 1
    loose = scope.last_length(ramp.error * ramp.scale < margin)
    return (0, length) if length >= loose else (margin, loose)


def _whole(name: str, ramp: Ramp, result: Value, scope: Scope) -> tuple[Size, float]:
    """The ramp rounded down, up or towards zero, and the length up to which that is so."""
    margin, length = margin_of(ramp, scope)

    def rounded(halves: Size) -> Size:
        if name == "ceil":
            return -(-halves // (2 * ramp.scale))
        return halves // (2 * ramp.scale) if name == "floor" else expr.truncate(halves, 2 * ramp.scale)

    if margin == 0:
        return rounded(2 * ramp.form), length
    lo, hi = rounded(2 * (ramp.form - margin) + 1), rounded(2 * (ramp.form + margin) - 1)
    return expr.clip(own_cell(result, INT32), lo, hi) if possible(lt(lo, hi)) else lo, length


def _whole_ramp(name: str, ramp: Ramp, result: Value, scope: Scope) -> Ramp:
    form, length = _whole(name, ramp, result, scope)
    return _rounded(form, 1, np.where(scope.rungs <= length, 0, INF), result.shape, result.dtype, scope)


def as_integer(ramp: Ramp, result: Value, scope: Scope) -> Size | None:
    form, length = _whole("truncate", ramp, result, scope)
    return form if scope.relies_on(length, result.line, ROUNDS) else None


def compared(name: str, ramps: Sequence[Ramp], result: Value, scope: Scope) -> Size | None:
    """Where the two sides are too close to call, the result is a cell of its own."""
    gap = _exactly("sub", ramps)
    margin, length = margin_of(gap, scope)
    is_mask = len(result.axes) > 1
    is_wanted = is_mask or (len(result.axes) == 1 and mentions(gap.form, T))  # a stream cannot just compute those
    if (margin and not is_wanted) or not scope.relies_on(length, result.line, ROUNDS, is_needed=is_mask):
        return None
    form = COMPARISONS[name](gap.form, 0)
    return select(within(gap.form, 1 - margin, margin), own_cell(result), form) if margin else form


def clamped_region(ramps: Sequence[Ramp], result: Value, scope: Scope) -> list[Case]:
    """On a band, `max(0, x)` is exactly 0 where x is below it by a margin: the reach of an interpolation kernel."""
    others = [x for x in ramps if x.form != 0]
    if len(result.axes) < 2 or len(others) != 1 or not isinstance(others[0].form, Expr):
        return []
    margin, length = margin_of(others[0], scope)
    is_known = scope.relies_on(length, result.line, ROUNDS)
    return [Case(ge(-others[0].form, margin), 0.0)] if is_known else []
