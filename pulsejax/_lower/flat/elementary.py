"""Elementary functions from arithmetic alone, so that they run on whole vectors and need no C library."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from pulsejax._lower.flat.expressions import FLOAT32, FLOAT64, INT32, Const, Expr, apply, seldom, where

_LN2 = Fraction("0.693147180559945309417232121458176568")
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")
# tanh(x) / x as a ratio of polynomials in x squared, fitted for the least relative error up to _TANH_END.
_TANH_END = 9.0
_TANH_ABOVE = (1.0, 0.133839803, 0.00349899608, 2.06612626e-05, 1.34198219e-08)
_TANH_BELOW = (1.0, 0.467173018, 0.0258902064, 0.000329103837, 7.80472936e-07)

# The other functions are built on these as operations, so that a back end may have its own.
exp, expm1, log, log1p, with_sign = (
    functools.partial(apply, op) for op in ("exp", "expm1", "log", "log1p", "with_sign")
)


def copy_sign(size: Expr, like: Expr) -> Expr:
    """`size`, which is not negative, with the sign of `like`."""
    return (size.bits | (like.bits & np.iinfo(like.bits.dtype).min)).viewed(size.dtype)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = Const(x.dtype, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


@functools.cache
def _fitted(fn: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The polynomial through Chebyshev's points, which is within a bit or two of the best one."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(fn), degree, (low, high))
    return np.real(series.convert(kind=np.polynomial.Polynomial).coef).tolist()


def _limited(x: Expr, low: float, high: float) -> Expr:
    """NaN passes."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _ln2(dtype: np.dtype) -> tuple[float, float]:
    """A part short enough that its product with any exponent is exact, and the rest."""
    scale = 2 ** (np.finfo(dtype).nmant - np.finfo(dtype).nexp)
    short = Fraction(round(_LN2 * scale), scale)
    return float(short), float(_LN2 - short)


def _exp_curvature(r: float) -> float:
    return sum(r**k / math.factorial(k + 2) for k in range(13))


def _exp_parts(x: Expr) -> tuple[Expr, Expr, list[float]]:
    """`half`, `r` and `c` with exp(x) = 2 half (1 + r + r^2 c(r)). Halving keeps the largest power of two finite."""
    info, (short, rest) = np.finfo(x.dtype), _ln2(x.dtype)
    x = _limited(x, info.minexp * math.log(2), info.maxexp * math.log(2) + 0.1)
    rounder = 1.5 * 2.0**info.nmant - info.minexp  # adding it leaves the exponent of `half` in the last bits
    shifted = x * (1 / math.log(2)) + rounder
    power = shifted - rounder
    is_single = x.dtype == FLOAT32
    series = _fitted(_exp_curvature, -0.35, 0.35, 4) if is_single else [1 / math.factorial(k) for k in range(2, 14)]
    return (shifted.bits << info.nmant).viewed(x.dtype), power * -rest + (power * -short + x), series


def _exp(x: Expr) -> Expr:
    half, r, series = _exp_parts(x)
    return _polynomial(r, [2 * c for c in (1, 1, *series)]) * half


def _expm1(x: Expr) -> Expr:
    half, r, series = _exp_parts(x)
    return (half * (r * r * _polynomial(r, series) + r) + (half - 0.5)) * 2


def _log(x: Expr) -> Expr:
    """With x = 2^e (1 + f) and s = f / (2 + f), the logarithm of 1 + f is 2 atanh(s)."""
    info, (short, rest) = np.finfo(x.dtype), _ln2(x.dtype)
    exponent = (x.bits - Const(x.dtype, math.sqrt(0.5)).bits) >> info.nmant
    f = (x.bits - (exponent << info.nmant)).viewed(x.dtype) - 1
    s, power = f / (f + 2), exponent.to(INT32).to(x.dtype)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if x.dtype == FLOAT32 else 10)])
    result = power * short + (f - (s * (f - series) - power * rest))
    return where(abs(x) < float(info.tiny), -np.inf, where(x < 0, np.nan, where(x < np.inf, result, x)))


def _log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + where(abs(lost) < 1, lost, 0)


def _tanh(x: Expr) -> Expr:
    if x.dtype == FLOAT64:
        grown = expm1(2 * _limited(abs(x), 0, 20))
        return with_sign(grown / (grown + 2), x)
    x = _limited(x, -_TANH_END, _TANH_END)
    return _limited(x * _polynomial(x * x, _TANH_ABOVE) / _polynomial(x * x, _TANH_BELOW), -1, 1)


@functools.cache
def _quarters_per_radian() -> list[float]:
    """2 / pi in pieces of 28 bits, whose products with a float32 are exact in float64."""
    digits = [int(2 / _PI * 2 ** (28 * k)) % 2**28 for k in range(1, 9)]
    return [digit * 2.0 ** (-28 * k) for k, digit in enumerate(digits, 1)]


def _quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """The nearest whole number of quarter turns, modulo 4, and the radians that are left."""
    wide, pieces = x.to(FLOAT64), _quarters_per_radian()

    def wrapped(turns: Expr) -> Expr:
        return turns - apply("roundeven", turns * 0.25) * 4

    general = functools.reduce(lambda total, piece: wrapped(total + wrapped(wide * piece)), pieces, wide * 0)
    turns = seldom(abs(x) > 2.0**24, general, wrapped(wide * pieces[0]) + wide * math.fsum(pieces[1:]))
    whole = apply("roundeven", turns)
    count = (whole.to(FLOAT32) + 1.5 * 2**23).bits
    return count, where(abs(x) < 0.75, x, ((turns - whole) * (math.pi / 2)).to(FLOAT32))


def _sine(count: Expr, r: Expr) -> Expr:
    square = r * r
    sine = r * square * _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 5)]) + r
    cosine = _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
    return (where((count & 1).eq(0), sine, cosine).bits ^ ((count & 2) << 30)).viewed(FLOAT32)


def _cos(x: Expr) -> Expr:
    count, r = _quarter_turns(x)
    return _sine(count + 1, r)


def _atan_ratio(square: float) -> float:
    return (math.atan(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _atan2(y: Expr, x: Expr) -> Expr:
    is_steep = abs(y) > abs(x)
    ratio = where(is_steep, abs(x), abs(y)) / where(is_steep, abs(y), abs(x))
    ratio = where(abs(x).eq(abs(y)), where(x.eq(0), 0, Const(x.dtype, 1)), ratio)
    square = ratio * ratio
    angle = ratio * square * _polynomial(square, _fitted(_atan_ratio, 0, 1, 8)) + ratio
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return with_sign(abs(where(with_sign(1, x) < 0, math.pi - angle, angle)), y)


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _erfc_ratio(u: float) -> float:
    x = 2 / (u + 0.5) - 2
    return math.erfc(x) * math.exp(x * x) / (u + 0.5)


def _erf_near(x: Expr) -> Expr:
    return x * _polynomial(x * x, _fitted(_erf_ratio, 0, 1, 6))


def _erfc_far(size: Expr) -> Expr:
    t = 2 / (size + 2)
    return exp(-(size * size)) * t * _polynomial(t - 0.5, _fitted(_erfc_ratio, -0.34, 0.31, 8))


def _erfc(x: Expr) -> Expr:
    far = _erfc_far(abs(x))
    return where(abs(x) < 0.5, 1 - _erf_near(x), where(x < 0, 2 - far, far))


def _erf_inv_ratio(w: float) -> float:
    x = math.sqrt(-math.expm1(-w))
    return statistics.NormalDist().inv_cdf((1 + x) / 2) / math.sqrt(2) / x


def _erf_inv_near(u: float) -> float:
    return _erf_inv_ratio(u + 2.5)


def _erf_inv_far(u: float) -> float:
    return _erf_inv_ratio((u + 3) ** 2)


def _erf_inv(x: Expr) -> Expr:
    """The ratio to x is smooth in w = -log(1 - x^2), and in the tails in its root."""
    w = -log((1 - x) * (1 + x))
    near = _polynomial(w - 2.5, _fitted(_erf_inv_near, -2.5, 2.5, 9))
    far = _polynomial(apply("sqrt", w) - 3, _fitted(_erf_inv_far, -0.77, 1.0, 9))
    return x * where(abs(x).eq(1), np.inf, where(w < 5, near, far))


def _pow(x: Expr, y: Expr) -> Expr:
    size = exp(log(abs(x).to(FLOAT64)) * y.to(FLOAT64)).to(FLOAT32)
    size = where(y.eq(0) | (abs(x).eq(1) & (x.eq(1) | y.eq(y))), 1, size)
    is_whole = apply("floor", y).eq(y)
    is_odd = is_whole & apply("floor", y * 0.5).ne(y * 0.5)
    return where((x < 0) & (x > -np.inf) & ~is_whole, np.nan, where(is_odd, with_sign(size, x), size))


def _in_float64(fn: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: fn(x.to(FLOAT64)).to(FLOAT32)


def _odd(fn: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return _in_float64(lambda x: with_sign(abs(fn(abs(x))), x))


def _asinh(x: Expr) -> Expr:
    return where(x < np.inf, log1p(x + x * x / (1 + apply("sqrt", x * x + 1))), x)


def _other_side(x: Expr) -> Expr:
    return apply("sqrt", (1 - x) * (1 + x))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "acos": lambda x: _atan2(_other_side(x), x),
    "acosh": _in_float64(lambda x: where(x < 1, np.nan, log(x + apply("sqrt", x * x - 1)))),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "asinh": _odd(_asinh),
    "atan": lambda x: _atan2(x, Const(x.dtype, 1)),
    "atan2": _atan2,
    "atanh": _odd(lambda x: 0.5 * log1p(2 * x / (1 - x))),
    "cbrt": _odd(lambda x: exp(log(x) / 3)),
    "cos": _cos,
    "cosh": _in_float64(lambda x: 0.5 * (exp(x) + exp(-x))),
    "erf": lambda x: where(abs(x) < 1, _erf_near(x), with_sign(abs(1 - _erfc_far(abs(x))), x)),
    "erf_inv": _erf_inv,
    "erfc": _erfc,
    "exp": _exp,
    "exp2": _in_float64(lambda x: exp(x * math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": _in_float64(lambda x: log(x) / math.log(2)),
    "logistic": lambda x: 1 / (1 + exp(-x)),
    "pow": _pow,
    "sin": lambda x: _sine(*_quarter_turns(x)),
    "sinh": _odd(lambda x: 0.5 * (expm1(x) - expm1(-x))),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "tanh": _tanh,
}
IN_FLOAT64 = ("exp", "expm1", "log", "log1p", "logistic", "tanh")
