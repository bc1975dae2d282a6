"""Bounds of an expression under a condition, proved by case splits and Fourier-Motzkin elimination.

Every answer is sound: a bound may be loose and `possible` may say yes in vain, never the reverse.
"""

import functools
import math

from pulsejax._index.expr import INF, Atom, Expr, Size, atoms, both, leaves, of_atom, rewrite

# A row says that the sum of coefficient * unknown, plus the constant, is not negative. Unknowns are numbered.
Terms = tuple[tuple[int, int], ...]
Rows = dict[Terms, int]

_GOAL = 0
_MOST_ROWS = 2000
_MOST_CASES = 20000


def _add(rows: Rows, terms: dict[int, int], const: int) -> bool:
    """Add a row, tightened to integers. False if it cannot hold."""
    common = math.gcd(*terms.values())
    if common == 0:
        return const >= 0
    key = tuple(sorted((unknown, c // common) for unknown, c in terms.items() if c))
    rows[key] = min(const // common, rows.get(key, const // common))
    return rows[key] + rows.get(tuple((unknown, -c) for unknown, c in key), INF) >= 0


def _eliminate(rows: Rows) -> float:
    """The largest value that the rows allow the goal."""
    while True:
        signs: dict[int, tuple[list[int], list[int]]] = {}
        for terms in rows:
            for unknown, c in terms:
                if unknown != _GOAL:
                    signs.setdefault(unknown, ([], []))[c < 0].append(abs(c))
        if not signs:
            return rows.get(((_GOAL, -1),), INF)
        if len(rows) > _MOST_ROWS:
            return INF
        # With unit coefficients on one side, elimination loses nothing to rounding.
        cost = {u: (min(max(a, default=1), max(b, default=1)), len(a) * len(b), u) for u, (a, b) in signs.items()}
        unknown = min(cost.values())[2]
        lower: list[tuple[int, dict[int, int], int]] = []
        upper: list[tuple[int, dict[int, int], int]] = []
        kept: Rows = {}
        for terms, const in rows.items():
            row = dict(terms)
            if (c := row.pop(unknown, 0)) == 0:
                kept[terms] = const
            else:
                (lower if c > 0 else upper).append((abs(c), row, const))
        for a, first, first_const in lower:
            for b, second, second_const in upper:
                merged = {u: b * first.get(u, 0) + a * second.get(u, 0) for u in first.keys() | second.keys()}
                if not _add(kept, merged, b * first_const + a * second_const):
                    return -INF
        rows = kept


@functools.lru_cache(maxsize=4096)
def _facts_of(atom: Atom) -> list[Size]:
    """What is known of an atom that is not split: its bounds, and for a floor its remainder."""
    this = of_atom(atom)
    facts = [sign * (this - int(bound)) for sign, bound in ((1, atom.lo), (-1, atom.hi)) if math.isfinite(bound)]
    if atom.kind == "div":
        remainder = atom.args[0] - atom.args[1] * this
        facts += [remainder, atom.args[1] - 1 - remainder]
    return facts


def _linear_maximum(goal: Size, facts: tuple[Size, ...]) -> float:
    """The maximum of `goal` where no fact is negative."""
    numbers: dict[Atom, int] = {}
    pending = [(fact, 0) for fact in facts] + [(goal, -1)]
    rows: Rows = {}
    while pending:
        e, goal_coefficient = pending.pop()
        terms = {_GOAL: goal_coefficient}
        for atom, c in e.terms if isinstance(e, Expr) else ():
            if atom not in numbers:
                numbers[atom] = len(numbers) + 1
                pending += [(fact, 0) for fact in _facts_of(atom)]
            terms[numbers[atom]] = c
        if not _add(rows, terms, e.const if isinstance(e, Expr) else e):
            return -INF
    return _eliminate(rows)


def _next_split(e: Size) -> Atom | None:
    return next((a for a in atoms(e) if a.kind == "ge" or (a.lo, a.hi) == (0, 1)), None)


@functools.lru_cache(maxsize=65536)
def greatest(goal: Size, given: Size = 1) -> float:
    """An upper bound of `goal` where `given` holds; -inf if it never does."""
    best, cases = -INF, 0
    pending: list[tuple[Size, Size, tuple[Size, ...], bool]] = [(goal, given, (), False)] if given != 0 else []
    while pending and best < INF:
        e, flag, facts, forked = pending.pop()
        if (cases := cases + 1) > _MOST_CASES:
            return INF
        atom = _next_split(flag) or _next_split(e)
        if atom is None:
            best = max(best, _linear_maximum(e, (*facts, flag - 1)))
        elif not forked or _linear_maximum(e, facts) > best:
            test = atom.args[0] if atom.kind == "ge" else of_atom(atom) - 1
            sides = [(_assume(flag, atom, truth), truth) for truth in (0, 1)]
            sides = [side for side in sides if side[0] != 0]
            for rest, truth in sides:
                pending.append((_assume(e, atom, truth), rest, (*facts, test if truth else -test - 1), len(sides) > 1))
    return best


def _assume(e: Size, atom: Atom, truth: int) -> Size:
    return rewrite(e, {atom: truth}.get, atom.leaves) if atom.leaves <= leaves(e) else e


def least(goal: Size, given: Size = 1) -> float:
    """A lower bound of `goal` where `given` holds; inf if it never does."""
    return -greatest(-goal, given)


def possible(*flags: Size) -> bool:
    return greatest(0, both(*flags)) > -INF


@functools.lru_cache(maxsize=16384)
def simplify(e: Size, given: Size) -> Size:
    """`e` without the comparisons that `given` decides."""

    def decide(atom: Atom) -> Size | None:
        if atom.kind != "ge":
            return None
        return 0 if not possible(given, of_atom(atom)) else None if possible(given, 1 - of_atom(atom)) else 1

    return rewrite(e, decide)


@functools.lru_cache(maxsize=4096)
def as_floor(e: Size) -> Size:
    """`e` as one floor or remainder, if it equals one. JAX spells both as a truncation and a correction."""
    floors = [atom for atom in atoms(e) if atom.kind == "div"]
    for atom in floors if len(floors) <= 2 else ():
        for plain in (of_atom(atom), atom.args[0] - atom.args[1] * of_atom(atom)):
            for candidate in (plain, -plain):
                if (gap := greatest(e - candidate)) == least(e - candidate):
                    return candidate + int(gap)
    return e
