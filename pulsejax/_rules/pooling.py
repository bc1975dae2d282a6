"""Sums over time whose terms use other summaries: variance, softmax pooling and their relatives.

Such a term is rewritten as `weight * factor * exp(log + shift) * product(x + c)`, in which `weight`, `log` and each x
are streams and the rest are summaries. The sum is accumulated about a running maximum and running means, and moved
to the true summaries at the end.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pulsejax._index.coords import Shape
from pulsejax._index.expr import substitute
from pulsejax._plan.builder import Builder
from pulsejax._plan.ops import Choose, Map, where
from pulsejax._plan.recurrence import Carry, Final, Recurrence, along, recur
from pulsejax._plan.reduce import MONOIDS
from pulsejax._plan.values import Value
from pulsejax._rules.axes import broadcast
from pulsejax._rules.movement import scalar
from pulsejax._rules.summary import Total
from pulsejax._trace.graph import Eqn

_MOST_TERMS = 16
_HIGHEST_POWER = 4

Pair = tuple[Value, Value]  # a stream plus a summary


class Term(NamedTuple):
    weight: Value | None = None
    factor: Value | None = None
    exponent: Pair | None = None
    centred: tuple[Pair, ...] = ()

    def map(self, on_stream: Callable[[Value], Value], on_summary: Callable[[Value], Value]) -> "Term":
        pairs = [(on_stream(x), on_summary(c)) for x, c in filter(None, (self.exponent, *self.centred))]
        exponent = pairs.pop(0) if self.exponent else None
        return Term(
            self.weight and on_stream(self.weight), self.factor and on_summary(self.factor), exponent, tuple(pairs)
        )


class _Inseparable(Exception):
    pass


def total(b: Builder, x: Value) -> Value | None:
    """The sum of `x` over time, or None if the summaries in it cannot be taken out."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    try:
        terms = _Expander(b).terms(x)
    except _Inseparable:
        return None
    return functools.reduce(functools.partial(b.pointwise, jnp.add), (_accumulate(b, term, x) for term in terms))


def _timeless(shape: Shape) -> Shape:
    return tuple(n if isinstance(n, int) else 1 for n in shape)


def _spread(b: Builder, x: Value, shape: Shape) -> Value:
    return broadcast(b, x, shape, range(len(x.shape)))


class _Expander:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.terms = functools.cache(self._terms)

    def join(self, fn: Callable[..., Any], x: Value | None, y: Value | None) -> Value | None:
        return self.b.pointwise(fn, x, y) if x and y else x or y

    def _terms(self, x: Value) -> list[Term]:
        if not x.axes:
            return [Term(factor=x)]
        if not x.late:
            return [Term(weight=x)]
        op = x.op
        if not isinstance(op, Map) or len(x.axes) > 1:
            raise _Inseparable
        operands = [need.value for need in op.needs]
        if isinstance(op, Choose) or op.params == "select":
            return self.selected(x, op)
        parts = [self.terms(operand) for operand in operands]
        if all(len(terms) == 1 and terms[0] == Term(factor=terms[0].factor) for terms in parts):
            factors = filter(None, (terms[0].factor for terms in parts))
            return [Term(factor=self.again(x, _timeless(x.shape), *factors))]
        name = op.params.name if isinstance(op.params, Eqn) else op.params
        if (op.moves and len(operands) == 1) or (name == "convert_element_type" and x.dtype.kind == "f"):
            on_stream, on_summary = (functools.partial(self.again, x, s) for s in (x.shape, _timeless(x.shape)))
            return [term.map(on_stream, on_summary) for term in parts[0]]
        terms = self.arithmetic(name, op.params, parts, x.dtype)
        if len(terms) > _MOST_TERMS or any(len(term.centred) > _HIGHEST_POWER for term in terms):
            raise _Inseparable
        return terms

    def again(self, x: Value, shape: Shape, *operands: Value) -> Value:
        """The operation that makes `x`, on other operands: streams, or summaries with 1 for the time axis."""
        op = x.op
        assert isinstance(op, Map)
        fixed = {} if shape == x.shape else {x.coords[x.axes[0]]: 0}
        needs = []
        for need, operand in zip(op.needs, operands, strict=True):
            operand = _spread(self.b, operand, _timeless(need.value.shape) if fixed else need.value.shape)
            needs.append(need._replace(value=operand, where=tuple(substitute(e, fixed) for e in need.where)))
        return self.b.add(Map(op.apply, needs, moves=op.moves), shape, x.dtype)

    def selected(self, x: Value, op: Map) -> list[Term]:
        """A mask becomes part of each term's weight."""
        masks = [need.value for need in op.needs[: op.params == "select"]]
        if any(mask.late for mask in masks):
            raise _Inseparable
        one, zero = (_spread(self.b, scalar(self.b, k, x.dtype), x.shape) for k in (1, 0))
        branches, terms = op.needs[len(masks) :], []
        for chosen in branches:
            for term in self.terms(chosen.value):
                weight = _spread(self.b, term.weight or one, x.shape)
                cases = [(need.when, weight if need is chosen else zero) for need in branches]
                masked = (
                    self.again(x, x.shape, *masks, *(y for _, y in cases)) if masks else self.b.choose(x.shape, cases)
                )
                terms.append(term._replace(weight=masked))
        return terms

    def arithmetic(self, name: Any, eqn: Any, parts: list[list[Term]], dtype: Any) -> list[Term]:
        first, second = parts[0], parts[-1]
        minus = [Term(factor=scalar(self.b, -1, dtype))]
        if name in ("add", "sub"):
            return self.sum(first + (second if name == "add" else self.product(second, minus)))
        if name in ("neg", "mul", "square"):
            return self.product(first, minus if name == "neg" else second)
        if name == "integer_pow" and 0 < eqn.params["y"] <= _HIGHEST_POWER:
            return functools.reduce(self.product, [first] * eqn.params["y"])
        if name == "div" and len(second) == 1 and second[0][2:] == (None, ()):
            invert = functools.partial(self.b.pointwise, jnp.reciprocal)
            return self.product(first, [second[0].map(invert, invert)])
        if name == "exp" and len(first) == 1 and first[0] == Term(centred=first[0].centred[:1]):
            return [Term(exponent=first[0].centred[0])]
        raise _Inseparable

    def sum(self, terms: list[Term]) -> list[Term]:
        """Streams and summaries that are only added stay together, as one `x + c`."""
        stream = constant = None
        others = []
        for term in terms:
            if term == Term(centred=term.centred[:1]):
                x, c = term.centred[0]
            elif term[2:] == (None, ()) and not (term.weight and term.factor and term.factor.late):
                x, c = (self.join(jnp.multiply, *term[:2]), None) if term.weight else (None, term.factor)  # type: ignore[assignment]
            else:
                others.append(term)
                continue
            stream, constant = self.join(jnp.add, stream, x), self.join(jnp.add, constant, c)
        if stream and constant:
            return [Term(centred=((stream, constant),)), *others]
        return [Term(stream, constant)] * bool(stream or constant) + others

    def product(self, left: list[Term], right: list[Term]) -> list[Term]:
        return [self.times(p, q) for p in left for q in right]

    def times(self, p: Term, q: Term) -> Term:
        for term, other in ((p, q), (q, p)):
            if (
                (k := other.factor)
                and other == Term(factor=k)
                and not k.late
                and term == Term(centred=term.centred[:1])
            ):
                scale = functools.partial(self.b.pointwise, jnp.multiply, k)
                return term.map(scale, scale)
        exponent: Any = p.exponent or q.exponent
        if p.exponent and q.exponent:
            exponent = tuple(self.join(jnp.add, x, y) for x, y in zip(p.exponent, q.exponent, strict=True))
        weight, factor = self.join(jnp.multiply, p.weight, q.weight), self.join(jnp.multiply, p.factor, q.factor)
        return Term(weight, factor, exponent, p.centred + q.centred)


def _moved(moments: Sequence[Any], offsets: Sequence[Any]) -> list[Any]:
    """From the sums of products of every subset of the x, to the same for `x + offset`. Subsets are bit masks."""
    moments = list(moments)
    for k, offset in enumerate(offsets):
        moments = [m + offset * moments[s - 2**k] if s >> k & 1 else m for s, m in enumerate(moments)]
    return moments


def _accumulate(b: Builder, term: Term, like: Value) -> Value:
    (axis,), count = like.axes, len(term.centred)
    one, zero = scalar(b, 1, like.dtype), scalar(b, 0, like.dtype)
    log, shift = term.exponent or (zero, zero)
    streams = [_spread(b, x, like.shape) for x in (term.weight or one, log, *(x for x, _ in term.centred))]
    summaries = [term.factor or one, shift, *(c for _, c in term.centred)]
    sums = Total(MONOIDS["reduce_sum"], (2**count, *_timeless(like.shape)), like.dtype)
    wide = sums.carry[0].dtype
    statistic = jax.ShapeDtypeStruct(_timeless(like.shape), wide)

    def advance(carry: Carry, real: Any, weight: Any, log: Any, *xs: Any) -> tuple[Carry]:
        moments, (top, mass, seen, *means) = carry[:2], carry[2:]
        log = where(along(real, axis, log), log, -math.inf).astype(wide)
        weight, *ys = (sums.masked(real, axis, x) for x in (weight, *xs))
        seen = jnp.maximum(seen, (weight != 0).any(axis, keepdims=True))
        new_top = lax.stop_gradient(jnp.maximum(top, log.max(axis, keepdims=True)))
        decay, weight = jnp.exp(top - new_top), weight * jnp.exp(log - new_top)
        ys = [jnp.where(weight == 0, mean, y) for y, mean in zip(ys, means, strict=True)]
        mass = lax.stop_gradient(mass * decay + abs(weight).sum(axis, keepdims=True))
        share = abs(weight) / jnp.where(mass == 0, 1, mass)
        new_means = [
            lax.stop_gradient(m + (share * (y - m)).sum(axis, keepdims=True)) for y, m in zip(ys, means, strict=True)
        ]
        offsets = [old - new for old, new in zip(means, new_means, strict=True)]
        subsets = itertools.product(*([1, y - m] for y, m in zip(ys[::-1], new_means[::-1], strict=True)))
        added = jnp.stack([functools.reduce(jnp.multiply, parts, weight).sum(axis, keepdims=True) for parts in subsets])
        moments = sums.plus(tuple(decay * jnp.stack(_moved(m, offsets)) for m in moments), added)
        return ((*moments, new_top, mass, seen, *new_means),)

    def start(*_: Any) -> Carry:
        zeros = [jnp.zeros(x.shape, x.dtype) for x in carry]
        return (*zeros[:2], zeros[2] + jnp.finfo(wide).min, *zeros[3:])

    def finish(carry: Carry, factor: Any, shift: Any, *constants: Any) -> Any:
        moment = _moved(carry[0], [mean + c for mean, c in zip(carry[5:], constants, strict=True)])[-1]
        # A sum of no terms is 0, whatever its factor is: a softmax over no frames divides by 0.
        shift, factor = (jnp.where(carry[4] != 0, x, 0) for x in (shift, factor))
        return jnp.squeeze(moment * jnp.exp(carry[2] + shift) * factor, axis).astype(like.dtype)

    carry = [*sums.carry, *[statistic] * (3 + count)]
    running = recur(b, Recurrence(streams, like.shape[axis], carry, advance, start))
    return b.add(Final(running, finish, summaries), like.shape[:axis] + like.shape[axis + 1 :], like.dtype)
