"""Pointwise expressions as operators, with XLA's results."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from pulsejax._lower.flat import arithmetic
from pulsejax._lower.flat.expressions import (
    BOOL,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    Apply,
    Const,
    Expr,
    apply,
    is_float,
    where,
)
from pulsejax._lower.flat.graphs import Unsupported
from pulsejax._lower.onnx.builder import Builder, Tensor, carrier, long_axes

_UINT64 = np.dtype("uint64")
_SHARED = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "quotient": "Div",
    "max": "Max",
    "min": "Min",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
# Sigmoid is left out: ONNX Runtime's has no relative accuracy below -10, where its logarithm is often taken.
_OF_FLOATS = _SHARED | {op: op.title() for op in "ceil cos erf exp floor log pow sin sqrt tanh".split()}
_OF_FLOATS |= {"fabs": "Abs", "fneg": "Neg", "roundeven": "Round"}
_OF_INTEGERS = _SHARED | {"and": "BitwiseAnd", "or": "BitwiseOr", "xor": "BitwiseXor"}
_OF_BOOLEANS = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not", "eq": "Equal", "ne": "Xor"}
_OF_BOOLEANS |= {"add": "Or", "max": "Or", "mul": "And", "min": "And"}
_IN_FLOAT64 = {*_OF_FLOATS, "rem"} - {"erf"}


def _is_negative(x: Expr) -> Expr:
    return (x < 0) | (1 / x < 0)


def _precedes(x: Expr, y: Expr) -> Expr:
    """In the total order. ONNX cannot see the sign of a NaN, so each counts as positive."""
    return (x < y) | (x.eq(y) & _is_negative(x) & ~_is_negative(y)) | (x.eq(x) & y.ne(y))


_FLOAT_DEFINITIONS: dict[str, Callable[..., Expr]] = {
    "eq_to": lambda x, y: ~(_precedes(x, y) | _precedes(y, x)),
    "expm1": lambda x: where(abs(x) < 0.5, apply("tanh", x * 0.5) * (apply("exp", x) + 1), apply("exp", x) - 1),
    "le_to": lambda x, y: ~_precedes(y, x),
    "lt_to": _precedes,
    "with_sign": lambda size, like: where(_is_negative(like), -size, size),
}


def _counted(op: str, x: Expr) -> Expr:
    """The bits that are set, or the zeros before the first. Neighbouring groups of bits are added, ever wider."""
    width = 8 * x.dtype.itemsize
    sizes = [2**k for k in range(width.bit_length() - 1)]
    if op == "ctlz":
        return width - _counted("ctpop", functools.reduce(lambda y, size: y | (y >> size), sizes, x))
    for size in sizes:
        lower = (2**width - 1) // (2**size + 1)
        x = (x & lower) + ((x >> size) & lower)
    return x


def _from_bits(bits: Expr) -> Expr:
    """A float32. In float64 its power of two is a product that never rounds."""
    exponent, fraction = (bits >> 23) & 0xFF, bits & 0x7FFFFF
    size = (fraction | 0x800000).to(FLOAT64) * 2.0**-150
    for k in range(8):
        size = where((exponent & 2**k).eq(0), size, size * 2.0 ** (2**k))
    size = where(exponent.eq(0), 0, where(exponent.eq(0xFF) & fraction.ne(0), np.nan, size.to(FLOAT32)))
    return where(bits >= 2**31, -size, size)


def _has_no_minus_zero(x: Expr) -> bool:
    values = np.asarray(x.value) if isinstance(x, Const) else x.values if isinstance(x, Tensor) else None
    return values is not None and not np.signbit(values[values == 0].astype(FLOAT32)).any()


def _is_plain_number(x: Expr) -> bool:
    return isinstance(x, Const) and _has_no_minus_zero(x)


def map_all(b: Builder, fn: Callable[..., Sequence[Expr]], *xs: Tensor) -> tuple[Tensor, ...]:
    """`fn` of each element."""
    shape, evaluator = np.broadcast_shapes(*(x.shape for x in xs)), _Evaluator(b)
    kept = long_axes(shape)

    def operand(x: Tensor) -> Expr:
        x = x.before("Expand")
        if x.values is not None and x.size == 1:
            return Const(x.dtype, x.values.item())
        sizes = (1,) * (len(shape) - len(x.shape)) + x.shape
        return b.reshape(x, [sizes[axis] for axis in kept] if x.size > 1 else ())

    return tuple(
        b.broadcast(y, shape, kept[len(kept) - len(y.shape) :]) for y in map(evaluator.tensor, fn(*map(operand, xs)))
    )


def mapped(b: Builder, fn: Callable[..., Expr], *xs: Tensor) -> Tensor:
    return map_all(b, lambda *args: [fn(*args)], *xs)[0]


def applied(b: Builder, op: str, *xs: Tensor) -> Tensor:
    return mapped(b, lambda *args: apply(op, *args), *xs)


def converted(b: Builder, x: Tensor, dtype: np.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.values is not None and np.can_cast(x.dtype, dtype):
        return b.constant(x.values.astype(dtype))
    return mapped(b, lambda x: x.to(dtype), x)


class _Evaluator:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._known: dict[Expr, Tensor] = {}

    def tensor(self, x: Expr) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if x not in self._known:
            if isinstance(x, Const):
                self._known[x] = self._b.constant(np.array(x.value).astype(x.dtype))
            else:
                assert isinstance(x, Apply)
                self._known[x] = self.tensor(self._lowered(x))
        return self._known[x]

    def _op(self, name: str, dtype: np.dtype, args: Sequence[Expr], **attributes: object) -> Tensor:
        inputs = [self.tensor(x) for x in args]
        return self._b.op(name, inputs, np.broadcast_shapes(*(x.shape for x in inputs)), dtype, **attributes)

    def _fitted(self, x: Tensor, dtype: np.dtype) -> Tensor:
        """Rounded or wrapped, as in an array of `dtype`."""
        return self._b.cast(self._b.cast(x, dtype, dtype), dtype, carrier(dtype))

    def _lowered(self, x: Apply) -> Expr:
        """A tensor, or a definition in simpler terms."""
        op, dtype, args, source = x.op, x.dtype, x.args, x.args[0].dtype
        if op == "select":
            return self._selected(*args)
        if op in ("convert", "cast", "bitcast"):
            return self._converted(op, args[0], dtype)
        if source in HALVES:
            return apply(op, *(x.to(FLOAT32) for x in args)).to(dtype)
        if source == BOOL:
            if op in _OF_BOOLEANS:
                return self._op(_OF_BOOLEANS[op], BOOL, args)
            return apply(op, *(x.to(INT32) for x in args)).to(dtype)
        if op == "ne" and args[0] is args[1] and is_float(source):
            return self._op("IsNaN", BOOL, args[:1])
        if op == "ne":
            return ~args[0].eq(args[1])
        result = self._of_floats(op, dtype, args) if is_float(source) else self._of_integers(op, dtype, args)
        if result is None and (result := arithmetic.definition(op, dtype, args)) is None:
            raise Unsupported(op)
        return result

    def _of_floats(self, op: str, dtype: np.dtype, args: Sequence[Expr]) -> Expr | None:
        if op not in _IN_FLOAT64 and not arithmetic.supports(op, args[0].dtype):
            raise Unsupported(f"{op} on {args[0].dtype}")
        if op in _OF_FLOATS:
            return self._op(_OF_FLOATS[op], dtype, args)
        if op == "rem":
            return self._op("Mod", dtype, args, fmod=1)
        return _FLOAT_DEFINITIONS[op](*args) if op in _FLOAT_DEFINITIONS else None

    def _of_integers(self, op: str, dtype: np.dtype, args: Sequence[Expr]) -> Expr | None:
        if op in _OF_INTEGERS:
            result = self._op(_OF_INTEGERS[op], dtype, args)
            return self._fitted(result, dtype) if op in ("add", "sub", "mul") else result
        if op == "remainder":
            return args[0] - apply("quotient", *args) * args[1]
        if op in ("ctpop", "ctlz"):
            return _counted(op, args[0].viewed(f"u{dtype.itemsize}")).viewed(dtype)
        if op not in ("shl", "shr"):
            return None
        x, count = args
        if isinstance(count, Const) and dtype.kind == "u":
            return apply("mul" if op == "shl" else "quotient", x, 2**count.value)
        # BitShift takes unsigned numbers only, so a negative one is shifted as its complement.
        sign = where(x < 0, Const(dtype, -1), 0) if op == "shr" and dtype.kind == "i" else Const(dtype, 0)
        wide = [self._b.cast(self.tensor(y), dtype, _UINT64) for y in (x ^ sign, count)]
        shifted = self._op("BitShift", dtype, wide, direction="LEFT" if op == "shl" else "RIGHT")
        shifted.stored = _UINT64
        return self._fitted(shifted, dtype) ^ sign

    def _selected(self, test: Expr, yes: Expr, no: Expr) -> Expr:
        if isinstance(test, Const):
            return yes if test.value else no
        if yes.dtype == BOOL:
            return (test & yes) | (~test & no)
        if not is_float(yes.dtype) or (_has_no_minus_zero(yes) and _has_no_minus_zero(no)):
            return self._op("Where", yes.dtype, [test, yes, no])
        # ONNX Runtime's Where keeps the sign of a zero only in its second choice, beside a single number as its first.
        # It also swaps the two to be rid of a Not, so negation is an Xor here.
        given = self.tensor(test)
        plain, one = given.before("Not"), Const(yes.dtype, 1)
        test, opposite = (given, given ^ True) if plain is given else (plain ^ True, plain)
        if _is_plain_number(yes):
            return self._op("Where", yes.dtype, [test, yes, no])
        if _is_plain_number(no):
            return where(opposite, no, yes)
        return self._op("Mul", yes.dtype, [where(test, one, no), where(opposite, one, yes)])

    def _converted(self, op: str, x: Expr, dtype: np.dtype) -> Expr:
        if x.dtype == dtype:
            return x
        if x.dtype.kind in "iu" and dtype.kind in "iu":
            y = self.tensor(x)
            return self._b.cast(y, dtype, carrier(dtype)) if np.can_cast(x.dtype, dtype) else self._fitted(y, dtype)
        if op == "bitcast" and dtype == FLOAT32:
            return _from_bits(x.viewed("uint32"))
        if op == "bitcast":
            raise Unsupported("the bits of a float")
        if x.dtype in HALVES:
            return self.tensor(x).as_type(FLOAT32).to(dtype)
        if dtype in HALVES:
            return self._fitted(self.tensor(x.to(FLOAT32)), dtype)
        return arithmetic.definition(op, dtype, (x,)) or self._b.cast(self.tensor(x), dtype, carrier(dtype))
