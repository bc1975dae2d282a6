"""What is computed for one element. Python numbers take the dtype of the expression beside them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np

BOOL, INT32, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("bool", "int32", "float32", "float64"))
FLOAT16, BFLOAT16 = np.dtype("float16"), np.dtype(jnp.bfloat16)
HALVES = (FLOAT16, BFLOAT16)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _operator(op: str, is_reflected: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    return lambda x, y: apply(op, y, x) if is_reflected else apply(op, x, y)


@dataclasses.dataclass(eq=False, slots=True)
class Expr:
    dtype: np.dtype

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def to(self, dtype: np.dtype) -> Expr:
        return self if dtype == self.dtype else Apply(np.dtype(dtype), "convert", (self,))

    def viewed(self, dtype: np.dtype | str) -> Expr:
        return self if self.dtype == dtype else Apply(np.dtype(dtype), "bitcast", (self,))

    @property
    def bits(self) -> Expr:
        return self.viewed(f"i{self.dtype.itemsize}")


@dataclasses.dataclass(eq=False, slots=True)
class Const(Expr):
    value: float


@dataclasses.dataclass(eq=False, slots=True)
class Apply(Expr):
    op: str
    args: tuple[Expr, ...]


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def _lifted(args: Iterable[Expr | float], dtype: np.dtype) -> tuple[Expr, ...]:
    return tuple(x if isinstance(x, Expr) else Const(dtype, x) for x in args)


def apply(op: str, *args: Expr | float) -> Expr:
    dtype = next(x.dtype for x in args if isinstance(x, Expr))
    return Apply(
        BOOL if op in (*COMPARISONS, "is_finite", "eq_to", "le_to", "lt_to") else dtype, op, _lifted(args, dtype)
    )


def where(test: Expr, yes: Expr | float, no: Expr | float) -> Expr:
    dtype = next(x.dtype for x in (yes, no) if isinstance(x, Expr))
    return Apply(dtype, "select", (test, *_lifted((yes, no), dtype)))


def seldom(test: Expr, general: Expr, usual: Expr) -> Expr:
    """`general`, which is computed only if `test` holds in some lane. Elsewhere `usual` must equal it."""
    return Apply(usual.dtype, "seldom", (test, general, usual))


def identity(op: str, dtype: np.dtype) -> Const:
    if op in ("add", "or", "xor", "mul"):
        return Const(dtype, 1 if op == "mul" else 0)
    if dtype == BOOL:
        return Const(dtype, op != "max")
    if op == "and":
        return Const(dtype, -1)
    least, most = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Const(dtype, least if op == "max" else most)


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Each node once, operands first. A reduction's term is left out."""
    found: dict[Expr, None] = {}

    def visit(x: Expr) -> None:
        if x not in found:
            for arg in x.args if isinstance(x, Apply) else ():
                visit(arg)
            found[x] = None

    for root in roots:
        visit(root)
    return list(found)
