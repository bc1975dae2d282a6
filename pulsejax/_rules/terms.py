"""One element of a value, written out as a sum of products of elements of simpler values.

An element that depends on both a query and a key is taken apart until each piece depends on one of them alone. In an
exponent, positions and running sums are taken apart even then, so that their growth can cancel. A factor stays as the
user computed it: if it overflows offline, it must do so here.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pulsejax._facts import masks
from pulsejax._index.coords import Shape, T, at
from pulsejax._index.expr import Expr, Size, atoms, bounds, cells, ge, leaves, mentions, of_atom, substitute, var
from pulsejax._index.solve import possible, simplify
from pulsejax._ir.monoids import Monoid, is_inexact, is_integral
from pulsejax._ir.nodes import Contract, Derivative, Fold, Pick, Running
from pulsejax._ir.ops import KEY, Index, Map, Recurrence, Segments, is_made_by, primitive_of
from pulsejax._ir.values import Need, Value, ancestors
from pulsejax._plan.maker import Maker

_MOST_TERMS = 16
_MOST_VISITS = 400
_HIGHEST_POWER = 4
_SUMS = ("add", "add_any", "sub")
_LINEAR = (*_SUMS, "mul", "div", "neg", "convert_element_type", "complex")
_EXPONENTIALS = {"exp": 1, "exp2": math.log(2), "cos": 1j, "sin": 1j}  # each is the real part of a multiple of one


class Inseparable(Exception):
    pass


class Undecided(Exception):
    """The element has one form where `condition` holds, and another elsewhere."""

    def __init__(self, condition: Size) -> None:
        self.condition = condition


class Element(NamedTuple):
    value: Value
    where: Shape
    is_inverted: bool = False


class Run(NamedTuple):
    """The sum or product of `frames` up to `where`. `total` holds that too, if the user computed it."""

    frames: Value
    where: Shape
    total: Value | None


class Log(NamedTuple):
    """A part of an exponent: `number * product(scale) * of`, in which `scale` does not change with time."""

    number: complex
    of: Element | Run | Size
    scale: tuple[Element, ...] = ()


class Power(NamedTuple):
    base: Element | Run
    exponent: Size


class Term(NamedTuple):
    """`number * product(factors) * product(powers) * exp(sum(logs))`, summed over the variables in `summed`.

    Of a real value it stands for its real part.
    """

    number: complex = 1
    factors: tuple[Element, ...] = ()
    powers: tuple[Power, ...] = ()
    logs: tuple[Log, ...] = ()
    summed: tuple[Size, ...] = ()
    is_complex: bool = False
    is_lopsided: bool = False  # it has an exponential of the query alone or of the key alone

    def times(self, other: "Term") -> "Term":
        if self.is_lopsided and other.is_lopsided:
            raise Inseparable  # offline each may overflow by itself, though their exponents cancel
        return Term(
            self.number * other.number,
            self.factors + other.factors,
            self.powers + other.powers,
            self.logs + other.logs,
            self.summed + other.summed,
            self.is_complex or other.is_complex,
            self.is_lopsided or other.is_lopsided,
        )


_MULTIPLES = {"neg": Term(-1), "real": Term(), "imag": Term(-1j, is_complex=True)}


def is_complex(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.complexfloating)


def only_moves(value: Value) -> bool:
    """Whether it copies elements, and their derivatives too."""
    op = value.op
    has_own_derivative = is_made_by(value, "stop_gradient") or (isinstance(op, Map) and isinstance(op.node, Derivative))
    return (op.moves and not has_own_derivative) or is_made_by(value, "select_n")


def _accumulated(value: Value) -> Value | None:
    """The frames of which `value` is the running sum."""
    if isinstance(value.op, Map) and isinstance(value.op.node, Pick) and isinstance(value.operands[0].op, Recurrence):
        kind = value.operands[0].op.accumulator
        return value.operands[0].operands[0] if isinstance(kind, Running) and kind.monoid is Monoid.SUM else None
    return None


def _drifts(value: Value) -> bool:
    """Whether it may be linear in a position or in a running sum."""
    sources = ancestors([value], lambda x: bool(x.axes) and (only_moves(x) or is_made_by(x, *_LINEAR)))
    return any((isinstance(x.op, Index) and x.dtype != bool) or _accumulated(x) for x in sources if x.axes)


def _scaled(logs: Sequence[Log], number: complex, *scale: Element) -> list[Log]:
    return [Log(log.number * number, log.of, log.scale + scale) for log in logs]


def _inverse(term: Term) -> Term:
    factors = tuple(x._replace(is_inverted=not x.is_inverted) for x in term.factors)
    powers = tuple(Power(base, -exponent) for base, exponent in term.powers)
    return term._replace(number=1 / term.number, factors=factors, powers=powers, logs=tuple(_scaled(term.logs, -1)))


class Expander:
    """Writes out elements at the queries and keys at which `given` holds."""

    def __init__(self, b: Maker, query: Size, given: Size) -> None:
        self.b, self.query, self.given = b, query, given
        self._names, self._visits = itertools.count(), itertools.count()

    def sides(self, *where: Size) -> int:
        """On how many of the query and the key an index depends."""
        return sum(any(mentions(e, x) for e in where) for x in (self.query, KEY))

    def is_joint(self, value: Value, where: Shape) -> bool:
        """Whether the element has to be taken apart."""
        return self.sides(*where) == 2

    def settled(self, e: Size) -> Size:
        """`e` without comparisons of the query with the key."""
        e = simplify(self.b.refine(e), self.given)
        for atom in atoms(e):
            if atom.kind == "ge" and self.sides(of_atom(atom)) == 2:
                raise Undecided(of_atom(atom))
        return e

    def holds(self, condition: Size) -> bool:
        condition = self.settled(condition)
        if not possible(self.given, condition):
            return False
        if not possible(self.given, 1 - condition):
            return True
        flags = [condition, *(of_atom(atom) for atom in atoms(condition) if atom.kind in ("ge", "cell"))]
        for flag in flags:
            is_open = bounds(flag) == (0, 1) and possible(self.given, flag) and possible(self.given, 1 - flag)
            if is_open and self.sides(flag) < 2:
                raise Undecided(flag)
        raise Inseparable

    def operands(self, value: Value, where: Shape) -> tuple[list[Need], tuple[Size, ...]]:
        """The needs of an element, and the new variables that they are summed over."""
        if next(self._visits) > _MOST_VISITS:
            raise Inseparable
        free = {atom for need in value.op.needs for e in need.where for atom in leaves(e) if atom.kind == "var"}
        free -= {atom for e in (*value.coords, T) for atom in leaves(e)}
        fresh: dict[Size, Size] = {
            of_atom(a): var(f"s{next(self._names)}", a.lo, a.hi) for a in sorted(free, key=lambda a: a.rank)
        }
        places = dict(zip(value.coords, where, strict=True)) | fresh
        needs = [
            Need(x, tuple(substitute(e, places) for e in index), substitute(when, places))
            for x, index, when in value.op.needs
        ]
        return needs, tuple(fresh.values())

    def copied(self, value: Value, where: Shape) -> Element | None:
        """The element that a move copies; None for a zero."""
        needs, _ = self.operands(value, where)
        for x, index, when in needs[1:] if is_made_by(value, "select_n") else needs:
            if self.holds(when):
                return Element(x, tuple(map(self.settled, index)))
        return None

    def leaf(self, value: Value, where: Shape) -> Element:
        """Looking through broadcasts keeps their axes out of the state."""
        while is_made_by(value, "broadcast_in_dim"):
            value, where, _ = self.operands(value, where)[0][0]
        if any(cells(e) for e in where):
            raise Inseparable
        return Element(value, where)

    def terms(self, value: Value, where: Shape) -> list[Term]:
        if (number := masks.uniform(value)) is not None:
            return [Term(number)] if number else []
        if self.is_joint(value, where):
            try:
                return self._terms(value, where)
            except Inseparable:
                number = self._by_facts(value, where)
                return [Term(number)] if number else []
        return [Term(factors=(self.leaf(value, where),), is_complex=is_complex(value))]

    def _by_facts(self, value: Value, where: Shape) -> float:
        for case in masks.cases_of(value.facts):
            if case.exact and self.holds(at(case.when, value.shape, where)):
                return case.number
        raise Inseparable

    def _terms(self, value: Value, where: Shape) -> list[Term]:
        _check_range(value)
        if only_moves(value):
            source = self.copied(value, where)
            return self.terms(source.value, source.where) if source else []
        if isinstance(op := value.op, Segments) and op.monoid is Monoid.PRODUCT:
            powers = tuple(Power(run, sign) for sign, run in self._segment(op, value, where))
            return [Term(powers=powers, is_complex=is_complex(value))]
        if not isinstance(op, Map):
            raise Inseparable
        needs, summed = self.operands(value, where)
        if isinstance(op.node, Contract) or (isinstance(op.node, Fold) and op.node.monoid is Monoid.SUM):
            return self.summed_product(needs, summed, is_complex(value))
        if summed or (primitive := primitive_of(value)) is None:
            raise Inseparable
        exponent = primitive.eqn.params.get("y") if primitive.eqn else None
        return self._arithmetic(primitive.name, exponent, needs, is_complex(value))

    def summed_product(self, needs: Sequence[Need], summed: tuple[Size, ...], in_complex: bool) -> list[Term]:
        found = [Term(summed=summed)]
        for x, where, _ in needs:
            terms = self.terms(x, where)
            # A product of real parts is not the real part of a product.
            if not is_complex(x) and (in_complex or any(term.is_complex for term in found)):
                terms = [half for term in terms for half in self._real_part(term)]
            found = _product(found, terms)
        return found

    def _real_part(self, term: Term) -> list[Term]:
        """As half the term and half its conjugate."""
        if not term.is_complex:
            return [term]

        def conjugate(x: Any) -> Any:
            if isinstance(x, Run) and is_complex(x.frames):
                raise Inseparable
            if not (isinstance(x, Element) and is_complex(x.value)):
                return x
            return x._replace(value=self.b.once(("conj", x.value), lambda: self.b.pointwise("conj", x.value)))

        half = term.times(Term(0.5))
        other = half._replace(
            number=half.number.conjugate(),
            factors=tuple(map(conjugate, term.factors)),
            powers=tuple(Power(conjugate(base), exponent) for base, exponent in term.powers),
            logs=tuple(Log(n.conjugate(), conjugate(of), tuple(map(conjugate, scale))) for n, of, scale in term.logs),
        )
        return [half, other]

    def _joined(self, real: list[Term], imaginary: list[Term]) -> list[Term]:
        """JAX may multiply a complex number by a real one part by part. Two parts of one term are that term again."""
        found, rest = [], list(imaginary)
        for term in real:
            if (partner := term.times(_MULTIPLES["imag"])) in rest:
                rest.remove(partner)
                found.append(term)
            else:
                found += self._real_part(term)
        return _few(found + [half.times(Term(1j, is_complex=True)) for term in rest for half in self._real_part(term)])

    def _arithmetic(self, name: str, power: int | None, needs: list[Need], in_complex: bool) -> list[Term]:
        first = needs[0][:2]
        if name in ("mul", "convert_element_type"):
            return self.summed_product(needs, (), in_complex)
        if name == "square" or (name == "integer_pow" and power and 0 < power <= _HIGHEST_POWER):
            return self.summed_product(needs * (power or 2), (), in_complex)
        if name in _MULTIPLES:
            return [term.times(_MULTIPLES[name]) for term in self.terms(*first)]
        if name == "complex":
            return self._joined(self.terms(*first), self.terms(*needs[1][:2]))
        if name in _SUMS:
            return self.sum(self.terms(*first), self.terms(*needs[1][:2]), -1 if name == "sub" else 1)
        if name == "div":
            below = self.terms(*needs[1][:2])
            if len(below) != 1 or below[0].summed or (below[0].is_complex and not in_complex):
                raise Inseparable
            return _product(self.terms(*first), [_inverse(below[0])])
        if name == "pow":
            logs = self.logs(*needs[1][:2])
            return [self._power(self.leaf(*first), logs, in_complex)._replace(is_lopsided=self._is_one_sided(logs))]
        is_wave = name in ("cos", "sin")
        if name not in _EXPONENTIALS or (is_wave and in_complex):
            raise Inseparable
        logs = self.logs(*first)
        if Log(-math.inf, 1) in logs and not is_wave:
            return []
        number = -1j if name == "sin" else 1
        term = Term(number, logs=tuple(_scaled(logs, _EXPONENTIALS[name])), is_complex=in_complex or is_wave)
        return [term._replace(is_lopsided=not is_wave and self._is_one_sided(logs))]

    def _is_one_sided(self, logs: Sequence[Log]) -> bool:
        return self.sides(*(e for _, x, _ in logs for e in (x.where if isinstance(x, (Element, Run)) else [x]))) == 1

    def sum(self, left: list[Term], right: list[Term], sign: int) -> list[Term]:
        """`x[query] - x[key]` is exact for close frames, and would not be as the difference of two long sums."""
        for term in (*left, *right):
            if self.sides(*(e for x in term.factors for e in x.where)) == 1 and not (term.logs or term.powers):
                raise Inseparable
        return _few([*left, *(term.times(Term(sign)) for term in right)])

    def _power(self, base: Element, logs: list[Log], in_complex: bool) -> Term:
        if self.sides(*base.where) or base.value.axes:
            raise Inseparable
        whole = [log.of * int(log.number.real) for log in logs if _is_whole(log) and isinstance(log.of, (int, Expr))]
        if len(whole) == len(logs):  # so the base may be negative
            return Term(powers=(Power(base, sum(whole)),), is_complex=in_complex)
        rate = self.b.once(("log", base.value), lambda: self.b.pointwise("log", base.value))
        return Term(logs=tuple(_scaled(logs, 1, Element(rate, base.where))), is_complex=in_complex)

    def logs(self, value: Value, where: Shape) -> list[Log]:
        """The element as a plain sum, as an exponent must be."""
        if (number := masks.uniform(value)) is not None:
            return [Log(number, 1)] if number else []
        if self.is_joint(value, where):
            try:
                return self._logs(value, where)
            except Inseparable:
                return [Log(self._by_facts(value, where), 1)]
        if self.sides(*where) and _drifts(value):
            try:
                return self._logs(value, where)
            except Inseparable:
                pass
        return [Log(1, self.leaf(value, where))]

    def _logs(self, value: Value, where: Shape) -> list[Log]:
        op = value.op
        if is_integral(value.dtype) or isinstance(op, Index):
            form = op.formula if isinstance(op, Index) and not op.data else value.facts.integer
            if form is None or cells(form := self.settled(at(form, value.shape, where))):
                raise Inseparable
            if is_integral(value.dtype) or value.dtype.itemsize >= 4:
                return [Log(1, form)]
        _check_range(value)
        if value.dtype.itemsize < 4:  # its rounding would be no small error in an exponent
            raise Inseparable
        if only_moves(value):
            source = self.copied(value, where)
            return self.logs(source.value, source.where) if source else []
        if frames := _accumulated(value):
            return [Log(1, Run(frames, where, value))]
        if isinstance(op, Segments) and op.monoid is Monoid.SUM:
            return [Log(sign, run) for sign, run in self._segment(op, value, where)]
        needs, summed = self.operands(value, where)
        primitive, is_outer = primitive_of(value), isinstance(op, Map) and isinstance(op.node, Contract)
        name = "mul" if is_outer else primitive.name if primitive else ""
        if summed or any(is_complex(x) and not is_complex(value) for x in value.operands):
            raise Inseparable
        signs: dict[str, list[complex]] = {"convert_element_type": [1], "neg": [-1], "sub": [1, -1], "complex": [1, 1j]}
        if name in signs or name in _SUMS:
            pairs = zip(needs, signs.get(name, [1, 1]), strict=True)
            return [log for (x, index, _), sign in pairs for log in _scaled(self.logs(x, index), sign)]
        if name not in ("mul", "div"):
            raise Inseparable
        return self._multiple(name, *(need[:2] for need in needs))

    def _multiple(self, name: str, left: tuple[Value, Shape], right: tuple[Value, Shape]) -> list[Log]:
        for varying, fixed in [(left, right), (right, left)] if name == "mul" else [(left, right)]:
            try:
                term, *others = self.terms(*fixed) or [Term(0)]
            except Inseparable:
                continue
            varies = term.logs or term.powers or self.sides(*(e for x in term.factors for e in x.where))
            is_plain = not (others or term.summed) and (is_complex(fixed[0]) or not term.is_complex)
            if is_plain and not varies and (term.number or name == "mul"):
                term = _inverse(term) if name == "div" else term
                return _scaled(self.logs(*varying), term.number, *term.factors) if term.number else []
        raise Inseparable

    def _segment(self, op: Segments, value: Value, where: Shape) -> list[tuple[int, Run]]:
        frames, index, _ = op.needs[0]
        before = at(op.before, value.shape, where)
        if not self.holds(ge(where[op.axis], before)):
            return []
        ends = [(1, where), (-1, (*where[: op.axis], before, *where[op.axis + 1 :]))]
        return [(sign, Run(frames, tuple(at(e, value.shape, end) for e in index), None)) for sign, end in ends]


def _is_whole(log: Log) -> bool:
    return not log.scale and log.number in (1, -1)


def has_wide_range(dtype: np.dtype) -> bool:
    """Offline, a narrow float may overflow where the same sum in another order does not."""
    return is_inexact(dtype) and jnp.finfo(dtype).maxexp >= np.finfo(np.float32).maxexp


def _check_range(value: Value) -> None:
    ranges = [jnp.finfo(x.dtype).maxexp for x in (value, *value.operands) if is_inexact(x.dtype)]
    if not has_wide_range(value.dtype) or ranges[0] < max(ranges):
        raise Inseparable


def _few(terms: list[Term]) -> list[Term]:
    if len(terms) > _MOST_TERMS:
        raise Inseparable
    return terms


def _product(left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
    return _few([p.times(q) for p, q in itertools.product(left, right)])
