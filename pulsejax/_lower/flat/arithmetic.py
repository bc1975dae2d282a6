"""Pointwise operations with XLA's results, defined by a few instructions."""

import functools
from collections.abc import Callable

import numpy as np

from pulsejax._lower.flat import elementary
from pulsejax._lower.flat.expressions import (
    BFLOAT16,
    BOOL,
    COMPARISONS,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    Apply,
    Const,
    Expr,
    apply,
    is_float,
    seldom,
    where,
)

_UINT16, _UINT32 = np.dtype("uint16"), np.dtype("uint32")
_INSTRUCTIONS = {*COMPARISONS, "add", "sub", "mul", "and", "or", "xor", "sqrt", "floor", "ceil", "roundeven"}
_SLOTS = {"div": 6, "sqrt": 8, "rsqrt": 14, "max": 2, "min": 2, "exp": 13, "expm1": 15, "tanh": 18, "logistic": 20}


def _cast(x: Expr, dtype: np.dtype) -> Expr:
    return Apply(dtype, "cast", (x,))


def _widened(x: Expr) -> Expr:
    bits = _cast(x.viewed(_UINT16), _UINT32)
    if x.dtype == BFLOAT16:
        return (bits << 16).viewed(FLOAT32)
    size = bits & 0x7FFF
    normal = (size << 13) + where(size >= 0x7C00, Const(_UINT32, 224 << 23), 112 << 23)
    small = _cast(size.viewed("int32"), FLOAT32) * 2.0**-24
    return (where(size < 0x400, small.viewed(_UINT32), normal) | ((bits & 0x8000) << 16)).viewed(FLOAT32)


def _narrowed(x: Expr, dtype: np.dtype) -> Expr:
    """Rounds to even by adding just under half a unit, and the last bit that is kept."""
    bits = x.viewed(_UINT32)
    if dtype == BFLOAT16:
        result = where(x.ne(x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    else:
        size = bits & 0x7FFFFFFF
        normal = apply("min", (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
        small = (abs(x) + 0.5).viewed(_UINT32) - 0x3F000000
        result = where(x.ne(x), 0x7E00, where(size < 113 << 23, small, normal)) | ((bits >> 16) & 0x8000)
    return _cast(result, _UINT16).viewed(dtype)


def _convert(x: Expr, dtype: np.dtype) -> Expr:
    if x.dtype in HALVES:
        return _widened(x).to(dtype)
    if dtype in HALVES:
        return _narrowed(x.to(FLOAT32), dtype)
    if dtype == BOOL:
        return x.ne(0)
    if is_float(x.dtype) and not is_float(dtype):  # saturates, and NaN gives 0
        info = np.iinfo(dtype)
        is_over, is_under = x >= float(info.max + 1), x <= float(info.min)
        inside = _cast(where(is_over | is_under | x.ne(x), 0, x), dtype)
        return where(is_over, info.max, where(is_under, info.min, inside))
    return _cast(x, dtype)


def _extreme(beats: str, x: Expr, y: Expr) -> Expr:
    """NaN wins."""
    if not is_float(x.dtype):
        return where(apply(beats, x, y), x, y)
    if isinstance(x, Const):
        x, y = y, x
    if isinstance(y, Const) and not np.isnan(y.value):
        return where(apply("le" if beats == "gt" else "ge", x, y), y, x)
    return where(x.ne(x), x, where(apply(beats, x, y), x, y))


def _safe_divisor(x: Expr, y: Expr) -> Expr:
    traps = y.eq(0) | (x.eq(np.iinfo(x.dtype).min) & y.eq(-1)) if x.dtype.kind == "i" else y.eq(0)
    return where(traps, 1, y)


def _is_positive(y: Expr) -> bool:
    return isinstance(y, Const) and y.value > 0


def _div(x: Expr, y: Expr) -> Expr:
    if is_float(x.dtype) or _is_positive(y):
        return apply("quotient", x, y)
    return where(y.eq(0), -1, apply("quotient", x, _safe_divisor(x, y)))


def _rem(x: Expr, y: Expr) -> Expr:
    if not is_float(x.dtype):
        if _is_positive(y):
            return apply("remainder", x, y)
        return where(y.eq(0), x, apply("remainder", x, _safe_divisor(x, y)))
    # In float64, a float32 remainder is exact while the quotient has at most 28 bits.
    size, unit = abs(x).to(FLOAT64), abs(y).to(FLOAT64)

    def less(rest: Expr, shift: int) -> Expr:
        return rest - apply("floor", rest / (unit * 2.0**shift)) * (unit * 2.0**shift)

    rest = seldom(size > unit * 2.0**28, functools.reduce(less, range(252, -1, -28), size), less(size, 0))
    return where(size < unit, x, elementary.with_sign(rest.to(x.dtype), x))


def _shift(op: str, kind: str, x: Expr, count: Expr) -> Expr:
    """A count outside the width shifts every bit out."""
    size, last = x.dtype.itemsize, 8 * x.dtype.itemsize - 1
    if isinstance(count, Const) and 0 <= count.value <= last:
        return apply(op, x.viewed(f"{kind}{size}"), count.value).viewed(x.dtype)
    steps = count.viewed(f"u{size}")
    shifted = apply(op, x.viewed(f"{kind}{size}"), apply("min", steps, last).viewed(f"{kind}{size}")).viewed(x.dtype)
    return shifted if kind == "i" else where(steps > last, 0, shifted)


def _sign(x: Expr) -> Expr:
    return where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, x))


def _round_away(x: Expr) -> Expr:
    whole = apply("floor", abs(x))
    return elementary.with_sign(where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def _abs(x: Expr) -> Expr:
    return apply("fabs", x) if is_float(x.dtype) else where(x < 0, -x, x)


def _nextafter(x: Expr, y: Expr) -> Expr:
    moved = (x.bits + where((y > x).eq(x > 0), Const(x.bits.dtype, 1), -1)).viewed(x.dtype)
    least = elementary.copy_sign(Const(x.bits.dtype, 1).viewed(x.dtype), y)
    return where(x.ne(x) | y.ne(y), np.nan, where(x.eq(y), y, where(x.eq(0), least, moved)))


def total_order(x: Expr) -> Expr:
    """Integers that sort as the floats do, with -0 below 0 and NaN beyond infinity."""
    return where(x.bits < 0, x.bits ^ np.iinfo(x.bits.dtype).max, x.bits) if is_float(x.dtype) else x


def integer_power(x: Expr, exponent: int) -> Expr:
    if exponent <= 0:
        return 1 / integer_power(x, -exponent) if exponent else Const(x.dtype, 1)
    if exponent == 1:
        return x
    half = integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


_DEFINITIONS: dict[str, Callable[..., Expr]] = {
    "abs": _abs,
    "add_any": lambda x, y: x + y,
    "clamp": lambda low, x, high: apply("min", apply("max", x, low), high),
    "clz": lambda x: apply("ctlz", x),
    "div": _div,
    "eq_to": lambda x, y: total_order(x).eq(total_order(y)),
    "is_finite": lambda x: abs(x) < np.inf,
    "le_to": lambda x, y: total_order(x) <= total_order(y),
    "lt_to": lambda x, y: total_order(x) < total_order(y),
    "max": functools.partial(_extreme, "gt"),
    "min": functools.partial(_extreme, "lt"),
    "neg": lambda x: apply("fneg", x) if is_float(x.dtype) else 0 - x,
    "nextafter": _nextafter,
    "not": lambda x: x ^ -1,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "population_count": lambda x: apply("ctpop", x),
    "rem": _rem,
    "round_away": _round_away,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "shift_left": functools.partial(_shift, "shl", "u"),
    "shift_right_arithmetic": functools.partial(_shift, "shr", "i"),
    "shift_right_logical": functools.partial(_shift, "shr", "u"),
    "sign": _sign,
    "square": lambda x: x * x,
    "with_sign": elementary.copy_sign,
    **elementary.FUNCTIONS,
}
OPERATIONS = _INSTRUCTIONS | _DEFINITIONS.keys()
_ON_BITS = ("bitcast", "select", "cast", "nextafter", "eq_to", "le_to", "lt_to")


def supports(op: str, dtype: np.dtype) -> bool:
    """Some definitions get their accuracy from float64, or from fits that are good to float32."""
    if op in elementary.FUNCTIONS:
        return is_float(dtype) and (dtype != FLOAT64 or op in elementary.IN_FLOAT64)
    return op != "rem" or dtype != FLOAT64


def slots(op: str) -> int:
    return _SLOTS.get(op, 40 if op in elementary.FUNCTIONS else 1)


def is_long(op: str) -> bool:
    """Whether one copy of it should be called, rather than written out at every use."""
    return slots(op) >= 40


def definition(op: str, dtype: np.dtype, args: tuple[Expr, ...]) -> Expr | None:
    """None for an instruction. 16-bit floats are computed in float32, and rounded after each operation."""
    if op == "convert":
        return _convert(args[0], dtype)
    if args[0].dtype in (FLOAT16, BFLOAT16) and op not in _ON_BITS:
        return apply(op, *(x.to(FLOAT32) for x in args)).to(dtype)
    return _DEFINITIONS[op](*args) if op in _DEFINITIONS else None
