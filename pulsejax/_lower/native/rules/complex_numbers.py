"""Complex arrays, as a real and an imaginary one."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from pulsejax._lower.native.arithmetic import supports
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.elementary import with_sign
from pulsejax._lower.native.expressions import BOOL, Const, Expr, apply, where
from pulsejax._lower.native.rules.control import flat
from pulsejax._lower.native.translate import COMPLEX, Parts, Unsupported, part_dtype, real_results, rule
from pulsejax._lower.native.views import View, constant
from pulsejax._trace.graph import Eqn

Pair = tuple[Expr, Expr]


def with_imaginary(x: Parts) -> Parts:
    return x if len(x) == 2 else (x[0], constant(0, x[0].dtype).broadcast(x[0].shape))


def bilinear(b: Builder, product: Callable[[View, View], View], x: Parts, y: Parts) -> Parts:
    """A product of arrays that are real or complex, from real ones."""
    if len(x) == 1 or len(y) == 1:
        return tuple(product(p, q) for p in x for q in y)
    real = b.apply("sub", product(x[0], y[0]), product(x[1], y[1]))
    return real, b.apply("add", product(x[0], y[1]), product(x[1], y[0]))


@rule(COMPLEX, "add add_any broadcast_in_dim concatenate cumsum dynamic_slice dynamic_update_slice gather neg pad")
@rule(COMPLEX, "reduce_sum reduce_window_sum reshape rev scatter scatter-add scatter-sub select_n slice split")
@rule(COMPLEX, "squeeze stack sub tile transpose unstack")
def _linear(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    def one(k: int) -> list[View]:
        fill = complex(eqn.params.get("fill_value") or 0)
        own = dataclasses.replace(eqn, params=eqn.params | {"fill_value": (fill.real, fill.imag)[k]})
        return list(real_results(b, own, [x[k % len(x)] for x in args]))

    return list(zip(one(0), one(1), strict=True))


@rule(COMPLEX, "dot_general conv_general_dilated")
def _product(b: Builder, eqn: Eqn, x: Parts, y: Parts) -> list[Parts]:
    return [with_imaginary(bilinear(b, lambda p, q: real_results(b, eqn, [p, q])[0], x, y))]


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


def times(p: Expr, q: Expr, r: Expr, s: Expr) -> Pair:
    return p * r - q * s, p * s + q * r


def _over(p: Expr, q: Expr, r: Expr, s: Expr) -> Pair:
    """Smith's method, which divides by the larger part first so that no square overflows."""
    is_flat = abs(r) >= abs(s)
    large, small = where(is_flat, r, s), where(is_flat, s, r)
    ratio = small / large
    scale = large + small * ratio
    real, imaginary = where(is_flat, p + q * ratio, p * ratio + q), where(is_flat, q - p * ratio, q * ratio - p)
    infinite = with_sign(Const(p.dtype, np.inf), r)
    return where(large.eq(0), infinite * p, real / scale), where(large.eq(0), infinite * q, imaginary / scale)


def _size(p: Expr, q: Expr) -> Expr:
    large, small = apply("max", abs(p), abs(q)), apply("min", abs(p), abs(q))
    result = large * apply("sqrt", 1 + (small / large) * (small / large))
    return where(result.ne(result), small, result)


def _exp(p: Expr, q: Expr) -> Pair:
    size = apply("exp", p)
    return size * apply("cos", q), where(q.eq(0), 0, size * apply("sin", q))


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
    "integer_pow": _whole_power,
    "log": _log,
    "mul": times,
    "ne": lambda p, q, r, s: (p.ne(r) | q.ne(s),),
    "pow": _power,
    "sign": lambda p, q: tuple(where(p.eq(0) & q.eq(0), 0, x / _size(p, q)) for x in (p, q)),
    "sqrt": _sqrt,
    "square": lambda p, q: times(p, q, p, q),
}


@rule(COMPLEX, " ".join(_FORMULAS))
def _pointwise(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    formula, dtype = _FORMULAS[eqn.name], args[0][0].dtype
    if eqn.name in ("exp", "log", "pow") and not supports("sin", dtype):
        raise Unsupported(f"{eqn.name} on {eqn.inputs[0].dtype}", eqn)
    if eqn.name == "integer_pow":
        formula = functools.partial(formula, eqn.params["y"])
    return [b.map_all(formula, *flat(with_imaginary(tuple(b.convert(part, dtype) for part in x)) for x in args))]
