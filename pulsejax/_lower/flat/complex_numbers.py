"""Complex arrays, as a real and an imaginary one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from pulsejax._lower.flat.expressions import Const, Expr, apply, where
from pulsejax._trace.graph import Eqn

Pair = tuple[Expr, Expr]
Part = TypeVar("Part")

LINEAR = """add add_any broadcast_in_dim concatenate cumsum dynamic_slice dynamic_update_slice gather neg pad reduce_sum
    reduce_window_sum reshape rev scatter scatter-add scatter-sub select_n slice split squeeze stack sub tile transpose
    unstack"""


def for_each_part(eqn: Eqn) -> list[Eqn]:
    """A linear equation, as it applies to real parts and to imaginary ones."""
    fill = complex(eqn.params.get("fill_value") or 0)
    return [dataclasses.replace(eqn, params=eqn.params | {"fill_value": part}) for part in (fill.real, fill.imag)]


def bilinear(
    combine: Callable[[str, Part, Part], Part],
    product: Callable[[Part, Part], Part],
    x: tuple[Part, ...],
    y: tuple[Part, ...],
) -> tuple[Part, ...]:
    """A product of arrays that are real or complex, from real ones."""
    if len(x) == 1 or len(y) == 1:
        return tuple(product(p, q) for p in x for q in y)
    real = combine("sub", product(x[0], y[0]), product(x[1], y[1]))
    return real, combine("add", product(x[0], y[1]), product(x[1], y[0]))


def times(p: Expr, q: Expr, r: Expr, s: Expr) -> Pair:
    return p * r - q * s, p * s + q * r


def _over(p: Expr, q: Expr, r: Expr, s: Expr) -> Pair:
    """Smith's method, which divides by the larger part first so that no square overflows."""
    is_flat = abs(r) >= abs(s)
    large, small = where(is_flat, r, s), where(is_flat, s, r)
    ratio = small / large
    scale = large + small * ratio
    real, imaginary = where(is_flat, p + q * ratio, p * ratio + q), where(is_flat, q - p * ratio, q * ratio - p)
    infinite = apply("with_sign", np.inf, r)
    return where(large.eq(0), infinite * p, real / scale), where(large.eq(0), infinite * q, imaginary / scale)


def _size(p: Expr, q: Expr) -> Expr:
    large, small = apply("max", abs(p), abs(q)), apply("min", abs(p), abs(q))
    result = large * apply("sqrt", 1 + (small / large) * (small / large))
    return where(result.ne(result), small, result)


def _exp(p: Expr, q: Expr) -> Pair:
    size = apply("exp", p)
    return size * apply("cos", q), where(q.eq(0), 0, size * apply("sin", q))


def _expm1(p: Expr, q: Expr) -> Pair:
    half_sine = apply("sin", q * 0.5)
    return apply("expm1", p) * apply("cos", q) - 2 * half_sine * half_sine, _exp(p, q)[1]


def _log(p: Expr, q: Expr) -> Pair:
    return apply("log", _size(p, q)), apply("atan2", q, p)


def _sqrt(p: Expr, q: Expr) -> Pair:
    large = apply("sqrt", 0.5 * _size(p, q) + 0.5 * abs(p))
    small = where(large.eq(0), 0, abs(q) / (2 * large))
    return where(p < 0, small, large), where(q < 0, -where(p < 0, large, small), where(p < 0, large, small))


def _power(p: Expr, q: Expr, r: Expr, s: Expr) -> Pair:
    real, imaginary = _exp(*times(*_log(p, q), r, s))
    is_one, is_zero = r.eq(0) & s.eq(0), p.eq(0) & q.eq(0) & (r > 0) & s.eq(0)
    return where(is_one, 1, where(is_zero, 0, real)), where(is_one | is_zero, 0, imaginary)


def _whole_power(exponent: int, p: Expr, q: Expr) -> Pair:
    one = Const(p.dtype, 1), Const(p.dtype, 0)
    if exponent <= 0:
        return _over(*one, *_whole_power(-exponent, p, q)) if exponent else one
    if exponent == 1:
        return p, q
    half = _whole_power(exponent // 2, p, q)
    return times(*times(*half, *half), p, q) if exponent % 2 else times(*half, *half)


_FORMULAS: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "abs": lambda p, q: (_size(p, q),),
    "div": _over,
    "eq": lambda p, q, r, s: (p.eq(r) & q.eq(s),),
    "exp": _exp,
    "expm1": _expm1,
    "integer_pow": _whole_power,
    "log": _log,
    "mul": times,
    "ne": lambda p, q, r, s: (p.ne(r) | q.ne(s),),
    "pow": _power,
    "sign": lambda p, q: tuple(where(p.eq(0) & q.eq(0), 0, x / _size(p, q)) for x in (p, q)),
    "sqrt": _sqrt,
    "square": lambda p, q: times(p, q, p, q),
}


POINTWISE = " ".join(_FORMULAS)


def formula(eqn: Eqn) -> Callable[..., tuple[Expr, ...]]:
    """Of each operand's real and imaginary part."""
    return functools.partial(_whole_power, eqn.params["y"]) if eqn.name == "integer_pow" else _FORMULAS[eqn.name]
