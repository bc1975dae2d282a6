"""Quasi-affine integer expressions.

An expression is a sum of atoms with integer coefficients. One that turns out constant is a plain `int`, a condition
is an expression that is 0 or 1, and equal expressions are the same object. Each knows its own bounds.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

INF = math.inf

_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_interning = threading.RLock()


class Atom:
    """A variable, an element of an array (`cell`), or one of `div`, `ge`, `select` and `product` of `args`."""

    __slots__ = ("__weakref__", "args", "hi", "kind", "leaves", "lo", "name", "rank")

    def __init__(self, kind: str, name: Any, args: tuple[Size, ...], lo: float, hi: float) -> None:
        self.kind, self.name, self.args, self.lo, self.hi = kind, name, args, lo, hi
        inner: frozenset[Atom] = frozenset().union(*(leaves(a) for a in args))
        self.leaves = inner | {self} if kind in ("var", "cell") else inner
        # Terms are ordered by content, so that every process emits the same program.
        self.rank = zlib.crc32(repr((kind, str(name), [_rank(a) for a in args], lo, hi)).encode())

    def __repr__(self) -> str:
        if self.kind == "var":
            return self.name
        return f"{self.name if self.kind == 'cell' else self.kind}({', '.join(map(str, self.args))})"


class Expr:
    """`const` plus the sum of `terms`, each an atom and its coefficient."""

    __slots__ = ("__weakref__", "const", "hi", "leaves", "lo", "rank", "terms")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], const: int) -> None:
        self.terms, self.const = terms, const
        self.lo: float = const + sum(c * (a.lo if c > 0 else a.hi) for a, c in terms)
        self.hi: float = const + sum(c * (a.hi if c > 0 else a.lo) for a, c in terms)
        self.leaves: frozenset[Atom] = frozenset().union(*(a.leaves for a, _ in terms))
        self.rank = hash((2 * const + 1, *((a.rank, 2 * c + 1) for a, c in terms)))

    @property
    def atom(self) -> Atom:
        return self.terms[0][0]

    def __add__(self, other: Size) -> Size:
        return combine([(self, 1), (other, 1)])

    def __sub__(self, other: Size) -> Size:
        return combine([(self, 1), (other, -1)])

    def __rsub__(self, other: Size) -> Size:
        return combine([(other, 1), (self, -1)])

    def __neg__(self) -> Size:
        return combine([(self, -1)])

    def __mul__(self, other: Size) -> Size:
        return _product(self, other) if isinstance(other, Expr) else combine([(self, int(other))])

    def __floordiv__(self, divisor: int) -> Size:
        return _floor_divide(self, divisor)

    def __mod__(self, divisor: int) -> Size:
        return self - divisor * (self // divisor)

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known")

    def __repr__(self) -> str:
        parts = [f"{'' if c == 1 else '-' if c == -1 else f'{c}*'}{a}" for a, c in self.terms]
        return " + ".join(parts + [str(self.const)] * bool(self.const)).replace("+ -", "- ")


Size: TypeAlias = int | Expr


def _rank(e: Size) -> int:
    return e.rank if isinstance(e, Expr) else e


def _intern(key: Hashable, make: Callable[..., Any], *args: Any) -> Any:
    found = _interned.get(key)
    if found is None:
        with _interning:
            found = _interned.setdefault(key, make(*args))
    return found


def _atom(kind: str, name: Any, args: tuple[Size, ...], lo: float, hi: float) -> Size:
    if lo == hi:
        return int(lo)
    return of_atom(_intern((kind, name, args, lo, hi), Atom, kind, name, args, lo, hi))


def of_atom(atom: Atom) -> Expr:
    terms = ((atom, 1),)
    return _intern((terms, 0), Expr, terms, 0)


def _linear(terms: Mapping[Atom, int], const: int) -> Size:
    kept = tuple(sorted(((a, c) for a, c in terms.items() if c), key=lambda term: term[0].rank))
    return _intern((kept, const), Expr, kept, const) if kept else const


def combine(parts: list[tuple[Size, int]], const: int = 0) -> Size:
    """`const` plus each part times its factor."""
    terms: dict[Atom, int] = {}
    for part, factor in parts:
        if isinstance(part, Expr):
            const += factor * part.const
            for atom, c in part.terms:
                terms[atom] = terms.get(atom, 0) + factor * c
        else:
            const += factor * int(part)
    return _linear(terms, const)


def var(name: str, lo: float = -INF, hi: float = INF) -> Size:
    return _atom("var", name, (), lo, hi)


def unbounded(name: str, lo: float = -INF) -> Expr:
    """A variable with no upper bound, which therefore never folds to an `int`."""
    variable = var(name, lo)
    assert isinstance(variable, Expr)
    return variable


def cell(array: Any, coords: tuple[Size, ...], lo: float, hi: float) -> Size:
    """An element of an array, of which only the bounds are known."""
    return _atom("cell", array, coords, lo, hi)


def bounds(e: Size) -> tuple[float, float]:
    return (e.lo, e.hi) if isinstance(e, Expr) else (e, e)


def leaves(e: Size) -> frozenset[Atom]:
    """The variables and cells in `e`."""
    return e.leaves if isinstance(e, Expr) else frozenset()


def mentions(e: Size, variable: Size) -> bool:
    return isinstance(variable, Expr) and variable.atom in leaves(e)


def cells(e: Size) -> list[Atom]:
    return sorted((a for a in leaves(e) if a.kind == "cell"), key=lambda a: a.rank)


def atoms(e: Size) -> Iterator[Atom]:
    """Every atom in `e` outside its cells' coordinates, inner ones first."""
    seen: set[Atom] = set()

    def visit(e: Size) -> Iterator[Atom]:
        for atom, _ in e.terms if isinstance(e, Expr) else ():
            if atom not in seen:
                seen.add(atom)
                for arg in atom.args if atom.kind != "cell" else ():
                    yield from visit(arg)
                yield atom

    return visit(e)


def has_product(e: Size) -> bool:
    return any(atom.kind == "product" for atom in atoms(e))


def _floor(x: float, divisor: int) -> float:
    return x if math.isinf(x) else int(x) // divisor


def _floor_divide(e: Expr, divisor: int) -> Size:
    if divisor < 0:
        return (-e) // -divisor
    whole = _linear({a: c // divisor for a, c in e.terms if c % divisor == 0}, e.const // divisor)
    rest = e - divisor * whole
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(c for _, c in rest.terms))
    if common > 1:
        return whole + _linear({a: c // common for a, c in rest.terms}, rest.const // common) // (divisor // common)
    for atom, c in rest.terms:
        if atom.kind == "div" and c == 1:
            inner, by = atom.args
            assert isinstance(by, int)
            return whole + (inner + by * (rest - of_atom(atom))) // (by * divisor)
    return whole + _atom("div", None, (rest, divisor), _floor(rest.lo, divisor), _floor(rest.hi, divisor))


def _is_flag(e: Expr) -> bool:
    # A coordinate on an axis of size 2 does not count: what replaces it may lie outside the axis.
    return e.lo >= 0 and e.hi <= 1 and all(atom.kind in ("ge", "select", "cell") for atom, _ in e.terms)


def _product(a: Expr, b: Expr) -> Size:
    for flag, other in ((a, b), (b, a)):
        if _is_flag(flag):
            return select(flag, other, 0)
    parts: list[tuple[Size, int]] = [(a, b.const), (b, a.const)]
    for x, c in a.terms:
        for y, d in b.terms:
            corners = [p * q if p and q else 0 for p in (x.lo, x.hi) for q in (y.lo, y.hi)]
            pair = tuple(of_atom(z) for z in sorted((x, y), key=lambda z: z.rank))
            parts.append((_atom("product", None, pair, min(corners), max(corners)), c * d))
    return combine(parts, -a.const * b.const)


def ge(a: Size, b: Size = 0) -> Size:
    e = a - b
    if not isinstance(e, Expr):
        return int(e >= 0)
    if e.lo >= 0 or e.hi < 0:
        return int(e.lo >= 0)
    if e.terms[0][1] < 0:
        return 1 - ge(-e - 1)
    common = math.gcd(*(c for _, c in e.terms))
    if len(e.terms) == 1 and _is_flag(of_atom(e.atom)):
        return of_atom(e.atom)
    return _atom("ge", None, (_linear({x: c // common for x, c in e.terms}, e.const // common),), 0, 1)


def lt(a: Size, b: Size) -> Size:
    return ge(b - 1, a)


def eq(a: Size, b: Size) -> Size:
    return both(ge(a, b), ge(b, a))


def within(e: Size, start: Size, stop: Size) -> Size:
    return both(ge(e, start), lt(e, stop))


def select(flag: Size, a: Size, b: Size) -> Size:
    """`a` where the condition `flag` holds, and `b` elsewhere."""
    if isinstance(flag, int):
        return a if flag else b
    a, b = (1 if a is flag else 0 if a == 1 - flag else a), (0 if b is flag else 1 if b == 1 - flag else b)
    gap = a - b
    if isinstance(gap, int):
        return b + gap * flag
    (a_lo, a_hi), (b_lo, b_hi) = bounds(a), bounds(b)
    lo, hi = min(a_lo, b_lo), max(a_hi, b_hi)
    if hi - lo > 1 and flag is ge(gap):
        lo = max(a_lo, b_lo)
    elif hi - lo > 1 and flag is ge(-gap):
        hi = min(a_hi, b_hi)
    return _atom("select", None, (flag, a, b), lo, hi)


def both(*flags: Size) -> Size:
    return functools.reduce(lambda a, b: select(a, b, 0), flags) if flags else 1


def either(*flags: Size) -> Size:
    return functools.reduce(lambda a, b: select(a, 1, b), flags) if flags else 0


def maximum(a: Size, b: Size) -> Size:
    return select(ge(a, b), a, b)


def minimum(a: Size, b: Size) -> Size:
    return select(ge(b, a), a, b)


def clip(e: Size, lo: Size, hi: Size) -> Size:
    return minimum(maximum(e, lo), hi)


def truncate(e: Size, divisor: int) -> Size:
    """Division that rounds towards zero."""
    if divisor < 0:
        return -truncate(e, -divisor)
    return select(ge(e), e // divisor, -(-e // divisor))


def rewrite(e: Size, replace: Callable[[Atom], Size | None], touching: frozenset[Atom] | None = None) -> Size:
    """Rebuild `e`, inner atoms first, with `replace(atom)` for each atom where that is not None.

    Parts that hold none of the leaves in `touching` are left alone.
    """
    done: dict[Atom, Size] = {}

    def rebuild(atom: Atom) -> Size:
        if atom.kind == "select" and isinstance(flag := visit(atom.args[0]), int):
            return visit(atom.args[2 - flag])
        args = tuple(visit(arg) for arg in atom.args)
        if args == atom.args:
            new = replace(atom)
            return of_atom(atom) if new is None else new
        if atom.kind == "cell":
            return cell(atom.name, args, atom.lo, atom.hi)
        built = _BUILD[atom.kind](*args)
        return built if touching is not None else visit(built)

    def visit(e: Size) -> Size:
        if not isinstance(e, Expr) or (touching is not None and touching.isdisjoint(e.leaves)):
            return e
        for atom, _ in e.terms:
            if atom not in done:
                done[atom] = of_atom(atom)
                done[atom] = rebuild(atom)
        return combine([(done[atom], c) for atom, c in e.terms], e.const)

    return visit(e)


_BUILD: dict[str, Callable[..., Size]] = {
    "div": lambda e, divisor: e // divisor,
    "ge": ge,
    "select": select,
    "product": lambda a, b: a * b,
}


def substitute(e: Size, values: Mapping[Size, Size]) -> Size:
    """Replace variables or cells, all at once."""
    if not isinstance(e, Expr):
        return e
    table = {key.atom: value for key, value in values.items() if isinstance(key, Expr) and key is not value}
    return rewrite(e, table.get, frozenset(table))


def slope(e: Size, variable: Expr) -> Fraction | None:
    """The rate at which `e` grows with `variable`, up to a bounded wobble; None if it has no single rate."""
    total = Fraction(0)
    for atom, c in e.terms if isinstance(e, Expr) else ():
        if variable.atom not in atom.leaves or atom.kind in ("ge", "cell"):
            continue
        rates = [slope(arg, variable) for arg in atom.args]
        if atom.kind == "var":
            total += c
        elif atom.kind == "div" and rates[0] is not None and isinstance(atom.args[1], int):
            total += c * rates[0] / atom.args[1]
        elif atom.kind == "select" and rates[1] is not None and rates[1] == rates[2]:
            total += c * rates[1]
        else:
            return None
    return total


@functools.lru_cache(maxsize=16384)
def eventually(e: Size, variable: Expr) -> Size:
    """What `e` becomes once `variable` is large: comparisons that drift with it are decided."""

    def decide(atom: Atom) -> Size | None:
        rate = slope(atom.args[0], variable) if atom.kind == "ge" else None
        return int(rate > 0) if rate else None

    return rewrite(e, decide) if mentions(e, variable) else e


def period(e: Size, variable: Expr) -> int:
    """A step in `variable` after which every floor in `e` has moved by a whole number."""
    rates = (slope(of_atom(atom), variable) for atom in atoms(e) if atom.kind == "div")
    return math.lcm(*(rate.denominator for rate in rates if rate))


def evaluate(e: Size, known: dict[Atom, Any]) -> Any:
    """The value of `e`, given those of its leaves as integers or integer arrays. `known` gains the other atoms."""
    if not isinstance(e, Expr):
        return e
    for atom, _ in e.terms:
        if atom not in known:
            known[atom] = _EVALUATE[atom.kind](*(evaluate(arg, known) for arg in atom.args))
    parts = [known[atom] if c == 1 else _times(c, known[atom]) for atom, c in e.terms]
    # Plain numbers first, so that they fold before they meet a traced array.
    parts = sorted([e.const] * bool(e.const) + parts, key=lambda part: hasattr(part, "aval"))
    return functools.reduce(_plus, parts)


def _beside(n: Any, other: Any) -> Any:
    """Sums and products in int32 may wrap on the way to a result that fits, so their constants may too."""
    wraps = isinstance(n, int) and getattr(other, "dtype", None) == "int32"
    return (n + 2**31) % 2**32 - 2**31 if wraps else n


def _plus(a: Any, b: Any) -> Any:
    return _beside(a, b) + _beside(b, a)


def _times(a: Any, b: Any) -> Any:
    return _beside(a, b) * _beside(b, a)


def _flag(e: Any) -> Any:
    """In the dtype of `e`: a wider one would keep what has wrapped from wrapping back."""
    return (e >= 0).astype(e.dtype) if hasattr(e, "dtype") else int(e >= 0)


def _selected(flag: Any, a: Any, b: Any) -> Any:
    return _times(flag, a) if isinstance(b, int) and b == 0 else _plus(b, _times(flag, _plus(a, -b)))


_EVALUATE: dict[str, Callable[..., Any]] = {
    "div": lambda e, divisor: e // divisor,
    "ge": _flag,
    "select": _selected,
    "product": _times,
}
