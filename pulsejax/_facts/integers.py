"""Integers and booleans: an expression that provably equals the user's arithmetic, in the user's dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from pulsejax._facts.scope import Scope
from pulsejax._index import expr
from pulsejax._index.expr import INF, Size, both, bounds, cells, either, eq, ge, lt, select
from pulsejax._index.intervals import INT32
from pulsejax._index.solve import greatest, least
from pulsejax._ir.values import Facts, Value
from pulsejax._trace.domain import Limit

COMPARISONS: dict[str, Callable[[Size, Size], Size]] = {
    "ge": ge,
    "lt": lt,
    "le": lambda a, b: ge(b, a),
    "gt": lambda a, b: lt(b, a),
    "eq": eq,
    "ne": lambda a, b: 1 - eq(a, b),
}
ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "neg": lambda a: -a,
    "abs": lambda a: expr.maximum(a, -a),
    "max": expr.maximum,
    "min": expr.minimum,
    "clamp": lambda lo, a, hi: expr.clip(a, lo, hi),
}
_LOGIC: dict[str, Callable[..., Size]] = {
    "and": both,
    "or": either,
    "not": lambda a: 1 - a,
    "xor": lambda a, b: select(a, 1 - b, b),
}
_MODULAR = ("add", "sub", "neg", "mul")  # an operand that has wrapped around gives the same result as one that has not
_WRAPS = Limit("Past that, arithmetic on positions overflows offline.", None, "Divide before you multiply.")


def dtype_bounds(dtype: Any) -> tuple[int, int]:
    return (0, 1) if dtype == bool else (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))


def own_cell(value: Value, limits: tuple[float, float] | None = None) -> Size:
    """The value's own element, of which only bounds are known."""
    return expr.cell(value.number, value.coords, *(limits or dtype_bounds(value.dtype)))


def unwrapped(facts: Facts) -> Size:
    form = facts.integer if facts.unwrapped is None else facts.unwrapped
    assert form is not None
    return form


def exact(value: Value, scope: Scope) -> Size:
    """What the value equals. Whoever asks may make the length at which it wraps around the stream's limit."""
    form, hoped = value.facts.integer, value.facts.unwrapped
    assert form is not None
    if hoped is None:
        return form
    length = scope.stays_within(hoped, value.shape, dtype_bounds(value.dtype))
    return hoped if scope.relies_on(length, value.line, _WRAPS) else form


def settled(form: Size | None, value: Value, scope: Scope) -> Facts:
    """The facts of a value that is `form` before any wrap-around."""
    if form is None:
        return Facts(own_cell(value))
    if value.dtype == bool:  # a mask made from data is reasoned about, but never evaluated
        return Facts(form if cells(form) or scope.can_evaluate(form, value.shape) else own_cell(value))
    lo, hi = dtype_bounds(value.dtype)
    if scope.stays_within(form, value.shape, (lo, hi)) < INF:
        return Facts(own_cell(value), unwrapped=form)
    is_bare = isinstance(form, int) or bool(cells(form))
    if scope.can_evaluate(form, value.shape) and (is_bare or fits_grid(form, value, scope)):
        return Facts(form)
    return Facts(own_cell(value, (max(least(form), lo), min(greatest(form), hi))))


def fits_grid(form: Size, value: Value, scope: Scope) -> bool:
    return scope.stays_within(form, value.shape, INT32) == INF


def infer(name: str, operands: Sequence[Value], forms: Sequence[Size], dtype: Any, scope: Scope) -> Size | None:
    """The result of a pointwise primitive before any wrap-around. `forms` are the operands' own, perhaps refined."""
    modular = name in _MODULAR and dtype != bool
    forms = [
        form if x.facts.unwrapped is None else x.facts.unwrapped if modular else exact(x, scope)
        for x, form in zip(operands, forms, strict=True)
    ]
    a, b = forms[0], forms[-1]
    if name == "convert_element_type":
        return 1 - eq(a, 0) if dtype == bool else a
    if name in COMPARISONS:
        return COMPARISONS[name](a, b)
    if dtype == bool:
        name = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(name, name)
    are_flags = all(lo >= 0 and hi <= 1 for lo, hi in map(bounds, forms))
    if name in _LOGIC and are_flags and (name != "not" or dtype == bool):
        return _LOGIC[name](*forms)
    if name in ARITHMETIC:
        return ARITHMETIC[name](*forms)
    if name == "mul":
        return None if expr.has_product(a * b) else a * b
    if name == "sign":
        return ge(a, 1) - lt(a, 0)
    return _by_constant(name, a, b, dtype) if isinstance(b, int) and len(forms) == 2 else None


def _by_constant(name: str, a: Size, b: int, dtype: Any) -> Size | None:
    if name in ("div", "rem") and b:
        return expr.truncate(a, b) if name == "div" else a - b * expr.truncate(a, b)
    if name == "and":
        return a % (b + 1) if b > 0 and b & (b + 1) == 0 else None
    if not name.startswith("shift") or not 0 <= b < jnp.iinfo(dtype).bits - 1:
        return None
    if name == "shift_left":
        return a * 2**b
    is_signed = jnp.issubdtype(dtype, jnp.signedinteger)
    return a // 2**b if is_signed == (name == "shift_right_arithmetic") else None
