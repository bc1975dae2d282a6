"""One term of a sum over the past, as a recurrence that carries differences and never a growing power or sum."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pulsejax._define import decay
from pulsejax._index.coords import Shape, T, coordinates, flat_index
from pulsejax._index.expr import (
    Expr,
    Size,
    both,
    bounds,
    combine,
    evaluate,
    leaves,
    mentions,
    of_atom,
    substitute,
    within,
)
from pulsejax._index.solve import greatest, least, simplify
from pulsejax._ir.monoids import Monoid, widened
from pulsejax._ir.nodes import Decaying, Role, made
from pulsejax._ir.ops import KEY, Map
from pulsejax._ir.steps import Check, Flag
from pulsejax._ir.values import Value, all_of
from pulsejax._plan.maker import Maker
from pulsejax._rules.terms import Element, Inseparable, Log, Power, Run, Term
from pulsejax._trace.graph import Var

_LONGEST_STRETCH = 64  # frames of a running sum that are added up one by one
_LARGEST_STEP = 2**16


class Past(NamedTuple):
    """A result of `shape` whose frame i sees, of `size` keys, those up to `i - lag` at which `conditions` hold."""

    shape: Shape
    query: Size
    size: Size
    lag: int
    conditions: tuple[Size, ...]


def gathered(b: Maker, x: Value, shape: Shape, where: Sequence[Size]) -> Value:
    """`x[where]`, with zeros off the ends of time. Of a constant it is a constant, so that `bind` computes it."""
    sizes = tuple(n for n in shape if isinstance(n, int))
    if x.timed or sizes != shape or any(mentions(e, T) for e in where):
        return b.view(x, shape, where, zeroed=True)
    grids = zip(coordinates(shape), np.indices(sizes, np.int32, sparse=True), strict=True)
    known = {u.atom: grid for u, grid in grids if isinstance(u, Expr)}
    places = evaluate(flat_index(where, x.shape), known)
    index = b.literal(np.broadcast_to(places, sizes).astype(np.int32))
    return b.add(Map((all_of(x), all_of(index)), made("take")), shape, x.dtype)


def _elements(term: Term) -> Iterator[Element | Run]:
    yield from term.factors
    yield from (power.base for power in term.powers)
    for log in term.logs:
        yield from log.scale
        yield from [log.of] if isinstance(log.of, (Element, Run)) else []


def _forms(term: Term) -> Iterator[Size]:
    yield from (e for x in _elements(term) for e in x.where)
    yield from (power.exponent for power in term.powers)
    yield from (log.of for log in term.logs if isinstance(log.of, (int, Expr)))


def _dtype(term: Term, result: np.dtype) -> np.dtype:
    values = [x.value if isinstance(x, Element) else x.frames for x in _elements(term)]
    dtypes = [widened(x.dtype) for x in values if jnp.issubdtype(x.dtype, jnp.inexact)]
    return np.result_type(widened(result), *dtypes, np.complex64 if term.is_complex else np.float32)


class Recurrent:
    """Builds the operands of one `Decaying`. They share their axes: time, then one for each variable of the term."""

    def __init__(self, b: Maker, monoid: Monoid, term: Term, past: Past, dtype: np.dtype) -> None:
        self.b, self.monoid, self.term, self.past, self.dtype = b, monoid, term, past, _dtype(term, dtype)
        forms, outer = [*_forms(term), *past.conditions], coordinates(past.shape)
        used = [x for x in (*outer, *term.summed) if x is not past.query and any(mentions(e, x) for e in forms)]
        self.kept, summed = [x for x in used if x in outer], [x for x in used if x not in outer]
        self.number = term.number * math.prod(int(bounds(x)[1]) + 1 for x in term.summed if x not in used)
        variables = [*self.kept[:-1], *summed, *self.kept[-1:]]  # a sum over the last axis vectorises worst
        self.summed = tuple(1 + variables.index(x) for x in summed)
        self.ahead, queries = max(-past.lag, 0), past.shape[outer.index(past.query)]
        self.shape: Shape = (queries + self.ahead, *(int(bounds(x)[1]) + 1 for x in variables))
        self.frame, *inner = coordinates(self.shape)
        self.places = dict(zip(variables, inner, strict=True))
        self.places |= {past.query: self.frame - self.ahead, KEY: self.frame - self.ahead - past.lag}
        on_query = [e for e in past.conditions if mentions(e, past.query)]
        on_key = [e for e in past.conditions if e not in on_query]
        self.has_query = both(self.exists(past.query, queries), substitute(both(*on_query), self.places))
        self.has_key = both(self.exists(KEY, past.size), substitute(both(*on_key), self.places))
        self.operands: list[tuple[Role, Value]] = []

    def result(self) -> Value:
        """In the result's shape, and in a dtype that may be wider than its own."""
        b, past = self.b, self.past
        for x in self.term.factors:
            self.factor(x)
        self.add_powers(self.term.powers)
        self.add_logs(self.term.logs)
        if self.monoid is Monoid.MAX:
            self.add(Role.KEY_LOG, self.scalar(0))
            self.add(Role.QUERY_LOG, self.scalar(0))
        elif not any(role is Role.KEY for role, _ in self.operands):
            self.add(Role.KEY, self.scalar(1))
        if self.number != 1 or (self.monoid is Monoid.SUM and self.past.conditions):
            self.add(Role.QUERY, self.scalar(self.number))
        roles, operands = zip(*self.operands, strict=True)
        kind = Decaying(self.monoid, roles, self.summed)
        carry = decay.carry_of(kind, [x.sized(1) for x in operands], self.dtype)
        full = np.broadcast_shapes(*(x.sized(1) for x in operands))
        axes = [axis for axis in range(1, len(full)) if axis not in self.summed]
        outputs = [Var((self.shape[0], *(full[a] for a in axes)), self.dtype), Var(self.shape[:1], np.dtype(bool))]
        running = b.recur(kind, operands, self.shape[0], carry)
        y, fault = b.results(running, outputs)
        b.checks[y] = Check(fault, Flag.OUT_OF_RANGE)
        where = [x if full[axis] > 1 else 0 for x, axis in zip(self.kept, axes, strict=True)]
        return b.view(y, past.shape, [past.query + self.ahead, *where])

    def add(self, role: Role, x: Value) -> None:
        """Keys and queries that do not count are selected away, as they are offline, whatever they hold."""
        counts = {Role.KEY: self.has_key, Role.KEY_LOG: self.has_key, Role.GAIN: 1, Role.RATE: 1}
        nothing = -math.inf if role in (Role.KEY_LOG, Role.QUERY_LOG) else 0
        self.operands.append((role, self.only(counts.get(role, self.has_query), x, nothing)))

    def scalar(self, number: complex) -> Value:
        number = number if self.dtype.kind == "c" else number.real
        return self.b.literal(np.full((1,) * len(self.shape), number, self.dtype))

    def exists(self, position: Size, size: Size) -> Size:
        """In the operands' coordinates, where a key or a query may lie before the first."""
        return within(substitute(position, self.places), 0, size)

    def spanned(self, *forms: Size) -> Shape:
        pairs = zip(coordinates(self.shape), self.shape, strict=True)
        return tuple(n if any(mentions(e, x) for e in forms) else 1 for x, n in pairs)

    def placed(self, *forms: Size) -> tuple[Shape, Shape]:
        """The forms in the operands' coordinates, and the shape over which they vary."""
        where = tuple(simplify(substitute(e, self.places), self.b.given(self.shape)) for e in forms)
        return where, self.spanned(*where)

    def only(self, condition: Size, x: Value, otherwise: float) -> Value:
        when = simplify(condition, self.b.given(self.shape))
        if when == 1:
            return x
        flags = self.b.computed(when, self.spanned(when), bool)
        return self.b.pointwise("select_n", flags, self.scalar(otherwise), x, dtype=self.dtype)

    def array(self, x: Element | Size) -> Value:
        if isinstance(x, int):
            return self.scalar(x)
        if isinstance(x, Expr):
            (form,), shape = self.placed(x)
            return self.b.cast(self.b.index(form, shape), self.dtype)
        if self.is_key(x) and any(mentions(e, self.past.query) for e in x.where):
            raise Inseparable  # an operand has one element for each frame, not for each pair
        where, shape = self.placed(*x.where)
        y = self.b.cast(gathered(self.b, x.value, shape, where), self.dtype)
        if not x.is_inverted:
            return y
        counts = self.has_key if self.is_key(x) else self.has_query if y.axes else 1
        return self.b.pointwise("div", self.scalar(1), self.only(counts, y, 1))

    def is_key(self, x: Element | Run | Size) -> bool:
        return any(mentions(e, KEY) for e in (x.where if isinstance(x, (Element, Run)) else [x]))

    def factor(self, x: Element) -> None:
        self.add(Role.KEY if self.is_key(x) else Role.QUERY, self.array(x))

    def differences(self, form: Size) -> tuple[Size, Size] | None:
        """How a form of positions changes as the key falls one frame behind, and what it is at the latest key."""
        parts = form.terms if isinstance(form, Expr) else ()
        if any(KEY.atom in atom.leaves and leaves(self.past.query) <= atom.leaves for atom, _ in parts):
            raise Inseparable
        of_key = combine([(of_atom(atom), c) for atom, c in parts if KEY.atom in atom.leaves])
        step = substitute(of_key, {KEY: KEY - 1}) - of_key
        placed = [substitute(e, self.places) for e in (step, form)]
        is_bounded = all(-_LARGEST_STEP < least(e) and greatest(e) < _LARGEST_STEP for e in placed)
        return (step, placed[1] if isinstance(placed[1], int) else form) if is_bounded else None

    def stretch(self, last: Run, first: Run) -> tuple[Size, list[tuple[int, Size]]] | None:
        """For a run up to the query less one up to the key: the key's frame, and the signed frames between them."""
        (axis,) = last.frames.axes
        others = [run.where[:axis] + run.where[axis + 1 :] for run in (last, first)]
        ends = last.where[axis] - self.past.query, first.where[axis] - KEY
        if last.frames is not first.frames or others[0] != others[1] or not all(isinstance(e, int) for e in ends):
            return None
        count = self.past.lag + ends[0] - ends[1]
        if not isinstance(count, int) or abs(count) > _LONGEST_STRETCH:
            return None
        start = first.where[axis]
        return start, [(1, start + 1 + k) for k in range(count)] + [(-1, start - k) for k in range(-count)]

    def frame_of(self, run: Run, position: Size, identity: int) -> Value:
        (axis,), b = run.frames.axes, self.b
        x = self.array(Element(run.frames, (*run.where[:axis], position, *run.where[axis + 1 :])))
        if identity:
            return self.only(self.exists(position, run.frames.shape[axis]), x, identity)
        if run.total is None:
            return x
        # The difference of two running sums is NaN once they overflow, which smaller frames cannot make them do.
        real = jnp.finfo(self.dtype)
        size, most = b.pointwise("abs", x, dtype=real.dtype), b.scalar(float(real.max) / 2**31, real.dtype)
        return b.pointwise(
            "select_n", b.pointwise("lt", size, most, dtype=bool), self.scalar(math.nan), x, dtype=x.dtype
        )

    def paired(self, runs: list[tuple[Any, Run, Any]]) -> Iterator[tuple[Any, Run, Any, Any]]:
        """Of signed runs with a tag, each that ends at the query with the `stretch` to its opposite; then the rest."""
        while runs:
            sign, run, tag = runs.pop(next((k for k, (_, x, _) in enumerate(runs) if not self.is_key(x)), 0))
            opposites = (k for k, (s, x, t) in enumerate(runs) if (s, t) == (-sign, tag) and self.stretch(run, x))
            partner = next(opposites, None)
            if partner is None and run.total is None:
                raise Inseparable
            yield sign, run, tag, None if partner is None else self.stretch(run, runs.pop(partner)[1])

    def raised(self, x: Value, exponent: Size) -> Value:
        if isinstance(exponent, int):
            return x if exponent == 1 else self.b.pointwise(made("integer_pow", y=exponent), x)
        return self.b.pointwise("pow", x, self.array(exponent))

    def add_powers(self, powers: Sequence[Power]) -> None:
        exponents: dict[Element, Size] = {}
        for base, exponent in powers:
            if isinstance(base, Element):
                exponents[base] = exponents.get(base, 0) + exponent
        for base, form in exponents.items():
            if found := self.differences(form):
                parts = list(zip((Role.GAIN, Role.QUERY), found, strict=True))
            elif self.is_key(form) and mentions(form, self.past.query):
                raise Inseparable
            else:
                parts = [(Role.KEY if self.is_key(form) else Role.QUERY, form)]
            for role, exponent in parts:
                if exponent != 0:
                    self.add(role, self.raised(self.array(base), exponent))
        for sign, run, _, stretch in self.paired([(sign, x, None) for x, sign in powers if isinstance(x, Run)]):
            assert stretch is not None  # only segments are products, and they have no total
            self.add(Role.GAIN, self.raised(self.frame_of(run, stretch[0], 1), sign))
            for direction, position in stretch[1]:
                self.add(Role.QUERY, self.raised(self.frame_of(run, position, 1), sign * direction))

    def add_log(self, role: Role, number: complex, scale: Sequence[Element], x: Value) -> None:
        for factor in [*map(self.array, scale), *([] if number == 1 else [self.scalar(number)])]:
            x = self.b.pointwise("mul", x, factor)
        self.add(role, x)

    def add_plain_log(self, number: complex, scale: Sequence[Element], x: Element | Size) -> None:
        self.add_log(Role.KEY_LOG if self.is_key(x) else Role.QUERY_LOG, number, scale, self.array(x))

    def add_logs(self, logs: Sequence[Log]) -> None:
        positions: dict[tuple[complex, tuple[Element, ...]], Size] = {}
        for number, of, scale in logs:
            if isinstance(of, (Element, int)):
                self.add_plain_log(number, scale, of)
            elif isinstance(of, Expr):
                sign = -1 if (-number, scale) in positions else 1
                positions[sign * number, scale] = positions.get((sign * number, scale), 0) + sign * of
        for (number, scale), form in positions.items():
            if found := self.differences(form):
                for role, part in zip((Role.RATE, Role.QUERY_LOG), found, strict=True):
                    if part != 0:
                        self.add_log(role, number, scale, self.array(part))
            elif self.is_key(form) and mentions(form, self.past.query):
                raise Inseparable
            else:
                self.add_plain_log(number, scale, form)
        for number, run, scale, stretch in self.paired([(n, x, s) for n, x, s in logs if isinstance(x, Run)]):
            if stretch is None:
                assert run.total is not None
                self.add_plain_log(number, scale, Element(run.total, run.where))
                continue
            self.add_log(Role.RATE, number, scale, self.frame_of(run, stretch[0], 0))
            for direction, position in stretch[1]:
                self.add_log(Role.QUERY_LOG, number * direction, scale, self.frame_of(run, position, 0))
