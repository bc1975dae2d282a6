"""Sums over time whose terms use other summaries: variance, softmax pooling and their relatives.

Such a term is rewritten as `weight * factor * exp(log + shift) * product(x + c)`, in which `weight`, `log` and each x
are streams and the rest are summaries. Every summary then either multiplies the whole sum or moves a centre of it, so
the sum can be accumulated first (`_define/moments.py`) and corrected at the end.

That is algebra of real numbers. So it is done on floats only, in at least float32, and where the result shows that
floats did not behave like real numbers, by overflow, underflow or cancellation, the stream is flagged.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from pulsejax._define import moments
from pulsejax._errors import Reason
from pulsejax._index.coords import Shape
from pulsejax._index.expr import substitute
from pulsejax._ir.monoids import is_float, widened
from pulsejax._ir.nodes import Moments
from pulsejax._ir.ops import Choose, Map, is_made_by, primitive_of
from pulsejax._ir.steps import Check, Flag
from pulsejax._ir.values import Value
from pulsejax._plan.maker import Maker
from pulsejax._rules.axes import broadcast

_MOST_TERMS = 16
_HIGHEST_POWER = 4
_MOST_CANCELLED = 2**-9  # the share of a sum that the rounding of its terms may make up

Pair: TypeAlias = tuple[Value, Value]  # a stream plus a summary


class Term(NamedTuple):
    weight: Value | None = None
    factor: Value | None = None
    exponent: Pair | None = None
    centred: tuple[Pair, ...] = ()
    masked: bool = False

    @property
    def is_product(self) -> bool:
        """Whether it is no more than a weight times a factor."""
        return self.exponent is None and not self.centred

    @property
    def is_factor(self) -> bool:
        return self.is_product and self.weight is None

    @property
    def is_centred(self) -> bool:
        """Whether it is one `x + c`."""
        return len(self.centred) == 1 and self == Term(centred=self.centred)

    def map(self, on_stream: Callable[[Value], Value], on_summary: Callable[[Value], Value]) -> "Term":
        pairs = [(on_stream(x), on_summary(c)) for x, c in filter(None, (self.exponent, *self.centred))]
        exponent = pairs.pop(0) if self.exponent else None
        weight, factor = self.weight and on_stream(self.weight), self.factor and on_summary(self.factor)
        return Term(weight, factor, exponent, tuple(pairs), self.masked)


class _Inseparable(Exception):
    pass


def total(b: Maker, x: Value) -> Value | None:
    """The sum of `x` over time, or None if the summaries in it cannot be taken out."""
    expander = _Expander(b)
    try:
        terms = expander.terms(x) if is_float(x.dtype) else []
    except _Inseparable:
        return None
    if not terms:
        return None
    wide = _widest(x.dtype, *expander.dtypes)
    largest = min(float(jnp.finfo(dtype).max) for dtype in (wide, *expander.dtypes))
    if (is_narrow := largest < jnp.finfo(wide).max / 2) and not all(map(_overflow_shows, terms)):
        raise b.refusal(
            "this sum uses a summary in a narrow float, where a frame may overflow offline unseen by a stream.",
            Reason.FUTURE,
            "Convert to float32 before that arithmetic, as jnp.var does.",
        )
    parts, faults, tops = map(list, zip(*(_accumulate(b, term, x, wide) for term in terms), strict=True))
    result = functools.reduce(functools.partial(b.pointwise, "add"), parts)
    size = functools.reduce(functools.partial(b.pointwise, "add"), (b.pointwise("abs", part) for part in parts))
    if expander.multiplied_out:
        noise = b.pointwise("mul", size, b.scalar(jnp.finfo(wide).eps / _MOST_CANCELLED, wide))
        faults.append(b.pointwise("gt", noise, b.pointwise("abs", result), dtype=bool))
    if is_narrow:
        faults += [b.pointwise("gt", top, b.scalar(np.log(largest), wide), dtype=bool) for top in tops]
        squares = [part for term, part in zip(terms, parts, strict=True) if term.centred]
        faults += [b.pointwise("gt", part, b.scalar(largest, wide), dtype=bool) for part in squares]
    result = b.cast(result, x.dtype)
    b.checks[result] = Check(functools.reduce(functools.partial(b.pointwise, "or"), faults), Flag.OUT_OF_RANGE)
    return result


def _overflow_shows(term: Term) -> bool:
    """Whether no frame of it can overflow unless its exponent or its sum does: a softmax's term, or a variance's."""
    if not term.centred:
        return term.exponent is not None or not (term.factor and term.factor.late)
    (stream, _), is_square = term.centred[0], term == Term(centred=term.centred[:1] * 2)
    return is_square and stream.dtype != widened(stream.dtype)  # one that was scaled has been widened


def _widest(*dtypes: Any) -> np.dtype:
    return max(map(widened, dtypes), key=lambda dtype: dtype.itemsize)


def _timeless(shape: Shape) -> tuple[int, ...]:
    return tuple(n if isinstance(n, int) else 1 for n in shape)


def _spread(b: Maker, x: Value, shape: Shape) -> Value:
    return broadcast(b, x, shape, range(len(x.shape)))


class _Expander:
    def __init__(self, b: Maker) -> None:
        self.b = b
        self.terms = functools.cache(self._terms)
        self.dtypes: set[np.dtype] = set()  # of the arithmetic that was taken apart
        self.multiplied_out = False  # whether a product of two sums was

    def apply(self, name: str, *operands: Value) -> Value:
        wide = _widest(*(x.dtype for x in operands))
        return self.b.pointwise(name, *(self.b.cast(x, wide) for x in operands))

    def join(self, name: str, x: Value | None, y: Value | None) -> Value | None:
        return self.apply(name, x, y) if x and y else x or y

    def _terms(self, x: Value) -> list[Term]:
        if not x.axes:
            return [Term(factor=x)]
        if not x.late:
            return [Term(weight=x)]
        if not isinstance(x.op, (Map, Choose)) or len(x.axes) > 1:
            raise _Inseparable
        if isinstance(x.op, Choose) or is_made_by(x, "select_n"):
            return self.selected(x)
        if is_made_by(x, "real", "imag"):
            return self.terms(self.components(x.operands[0])[0 if is_made_by(x, "real") else 1])
        operands, parts = x.operands, [self.terms(operand) for operand in x.operands]
        factors = [terms[0].factor for terms in parts if len(terms) == 1 and terms[0].is_factor and terms[0].factor]
        if len(factors) == len(parts):
            factors = [self.b.cast(factor, operand.dtype) for factor, operand in zip(factors, operands, strict=True)]
            return [Term(factor=self.again(x, _timeless(x.shape), *factors, dtype=x.dtype))]
        if not all(is_float(y.dtype) for y in (x, *operands)):
            raise _Inseparable
        self.dtypes.add(x.dtype)
        if x.op.moves and len(operands) == 1:
            on_stream, on_summary = (functools.partial(self.again, x, s) for s in (x.shape, _timeless(x.shape)))
            return [term.map(on_stream, on_summary) for term in parts[0]]
        terms = self.arithmetic(x, parts)
        if len(terms) > _MOST_TERMS or any(len(term.centred) > _HIGHEST_POWER for term in terms):
            raise _Inseparable
        return terms

    def components(self, z: Value) -> Pair:
        """The real and imaginary parts of a complex value, in real arithmetic."""
        b, primitive = self.b, primitive_of(z)
        if not (z.late and z.axes):
            real = jnp.finfo(z.dtype).dtype
            return b.pointwise("real", z, dtype=real), b.pointwise("imag", z, dtype=real)
        if not isinstance(z.op, Map) or any(x.dtype != z.dtype for x in z.operands) or primitive is None:
            raise _Inseparable
        pairs = [self.components(x) for x in z.operands]
        (p, q), (r, s) = pairs[0], pairs[-1]
        if primitive.name in ("add", "sub", "neg") or (z.op.moves and len(pairs) == 1):
            reals, imaginaries = zip(*pairs, strict=True)
            return self.again(z, z.shape, *reals), self.again(z, z.shape, *imaginaries)
        if primitive.name == "conj":
            return p, b.pointwise("neg", q)
        if primitive.name != "mul":
            raise _Inseparable
        pr, qs, ps, qr = (b.pointwise("mul", *pair) for pair in ((p, r), (q, s), (p, s), (q, r)))
        return b.pointwise("sub", pr, qs), b.pointwise("add", ps, qr)

    def again(self, x: Value, shape: Shape, *operands: Value, dtype: Any = None) -> Value:
        """The operation that makes `x`, on other operands: streams, or summaries with 1 for the time axis."""
        fixed = {} if shape == x.shape else {x.coords[x.axes[0]]: 0}
        needs = []
        for need, operand in zip(x.op.needs, operands, strict=True):
            operand = _spread(self.b, operand, _timeless(need.value.shape) if fixed else need.value.shape)
            needs.append(need._replace(value=operand, where=tuple(substitute(e, fixed) for e in need.where)))
        return self.b.add(dataclasses.replace(x.op, needs=tuple(needs)), shape, dtype or operands[-1].dtype)

    def selected(self, x: Value) -> list[Term]:
        """A mask becomes part of each term's weight, and keeps what it hides out of the running maximum."""
        b, by_data = self.b, isinstance(x.op, Map)
        masks, branches = (x.operands[:1], x.op.needs[1:]) if by_data else ([], x.op.needs)
        if any(mask.late for mask in masks) or not is_float(x.dtype):
            raise _Inseparable

        def only(k: int, y: Value, otherwise: float) -> Value:
            y = b.cast(y, widened(y.dtype)) if y.dtype.itemsize == 1 else y  # which may have no infinity
            y, blank = _spread(b, y, x.shape), _spread(b, b.scalar(otherwise, y.dtype), x.shape)
            cases = [y if other == k else blank for other in range(len(branches))]
            if by_data:
                return self.again(x, x.shape, *masks, *cases)
            return b.choose(x.shape, [(need.when, case) for need, case in zip(branches, cases, strict=True)])

        terms = []
        for k, chosen in enumerate(branches):
            for term in self.terms(chosen.value):
                weight = only(k, term.weight or b.scalar(1, x.dtype), 0)
                exponent = term.exponent and (only(k, term.exponent[0], -np.inf), term.exponent[1])
                terms.append(term._replace(weight=weight, exponent=exponent, masked=True))
        return terms

    def arithmetic(self, x: Value, parts: list[list[Term]]) -> list[Term]:
        if (primitive := primitive_of(x)) is None:
            raise _Inseparable
        name, first, second = primitive.name, parts[0], parts[-1]
        minus = [Term(factor=self.b.scalar(-1, x.dtype))]
        if name == "convert_element_type":
            return first  # it only rounds, short of an overflow
        if name in ("add", "sub"):
            return self.sum(first + (second if name == "add" else self.product(second, minus)))
        if name in ("neg", "mul", "square"):
            return self.product(first, minus if name == "neg" else second)
        if name == "integer_pow" and primitive.eqn and 0 < (power := primitive.eqn.params["y"]) <= _HIGHEST_POWER:
            return functools.reduce(self.product, [first] * power)
        if name == "div" and len(second) == 1 and second[0].is_product and not second[0].masked:
            invert = functools.partial(self.apply, "div", self.b.scalar(1, x.dtype))
            return self.product(first, [second[0].map(invert, invert)])
        if name == "exp" and len(first) == 1 and first[0].is_centred:
            return [Term(exponent=first[0].centred[0])]
        raise _Inseparable

    def sum(self, terms: list[Term]) -> list[Term]:
        """Streams and summaries that are only added stay together, as one `x + c`."""
        stream: Value | None = None
        constant: Value | None = None
        others = []
        for term in terms:
            if term.is_centred:
                stream = self.join("add", stream, term.centred[0][0])
                constant = self.join("add", constant, term.centred[0][1])
            elif term.is_factor:
                constant = self.join("add", constant, term.factor)
            elif term.is_product and not (term.factor and term.factor.late):
                stream = self.join("add", stream, self.join("mul", term.weight, term.factor))
            else:
                others.append(term)
        if stream and constant:
            return [Term(centred=((stream, constant),)), *others]
        return [Term(stream, constant), *others] if stream or constant else others

    def product(self, left: list[Term], right: list[Term]) -> list[Term]:
        self.multiplied_out |= len(left) > 1 and len(right) > 1
        return [self.times(p, q) for p in left for q in right]

    def times(self, p: Term, q: Term) -> Term:
        for term, other in ((p, q), (q, p)):
            if term.is_centred and other.is_factor and other.factor and not other.factor.late:
                scale = functools.partial(self.apply, "mul", other.factor)
                return term.map(scale, scale)
        exponent = p.exponent or q.exponent
        if p.exponent and q.exponent:
            exponent = self.apply("add", p.exponent[0], q.exponent[0]), self.apply("add", p.exponent[1], q.exponent[1])
        weight = self.never_zero(p.weight, q.weight) if p.weight and q.weight else p.weight or q.weight
        return Term(weight, self.join("mul", p.factor, q.factor), exponent, p.centred + q.centred, p.masked or q.masked)

    def never_zero(self, x: Value, y: Value) -> Value:
        """Their product, which an underflow leaves at the smallest float, so that the sum can tell it from a zero."""
        b, product = self.b, self.apply("mul", x, y)
        zero, tiny = (b.scalar(n, product.dtype) for n in (0, jnp.finfo(product.dtype).tiny))
        x_is, y_is, is_zero = (b.pointwise("eq", b.cast(z, product.dtype), zero, dtype=bool) for z in (x, y, product))
        is_lost = b.pointwise("xor", is_zero, b.pointwise("or", x_is, y_is))
        return b.pointwise("add", product, b.pointwise("select_n", is_lost, zero, tiny, dtype=product.dtype))


def _accumulate(b: Maker, term: Term, like: Value, wide: np.dtype) -> list[Value]:
    """A term's sum, whether that is out of range, and its largest exponent."""
    (axis,), one, zero = like.axes, b.scalar(1, like.dtype), b.scalar(0, like.dtype)
    log, shift = term.exponent or (zero, zero)
    streams = [_spread(b, x, like.shape) for x in (term.weight or one, log, *(x for x, _ in term.centred))]
    summaries = [b.cast(x, wide) for x in (term.factor or one, shift, *(c for _, c in term.centred))]
    carry = moments.carry_of(len(term.centred), _timeless(like.shape), wide)
    running = b.recur(Moments(axis, term.masked), streams, like.shape[axis], carry)
    shape = like.shape[:axis] + like.shape[axis + 1 :]
    return [b.final(running, shape, dtype, k, summaries) for k, dtype in enumerate([wide, np.dtype(bool), wide])]
