"""Bounds of an expression under a condition, proved by splitting it into linear cases.

Every answer is sound: a bound may be loose and `possible` may say yes in vain, never the reverse.
"""

import functools
import math

from pulsejax._index.expr import INF, Atom, Expr, Size, atoms, both, leaves, of_atom, rewrite
from pulsejax._index.inequalities import GOAL, Rows, add_row, highest_goal

_MOST_CASES = 20000


@functools.lru_cache(maxsize=4096)
def _facts_of(atom: Atom) -> list[Size]:
    """What is known of an atom that is not split: its bounds, and for a floor its remainder."""
    this = of_atom(atom)
    facts = [sign * (this - int(bound)) for sign, bound in ((1, atom.lo), (-1, atom.hi)) if math.isfinite(bound)]
    if atom.kind == "div":
        remainder = atom.args[0] - atom.args[1] * this
        facts += [remainder, atom.args[1] - 1 - remainder]
    return facts


def _linear_maximum(goal: Size, facts: tuple[Size, ...], above: float) -> float:
    """The maximum of `goal` where no fact is negative. It is made tight only if it lies `above` this."""
    numbers: dict[Atom, int] = {}
    pending = [(fact, 0) for fact in facts] + [(goal, -1)]
    rows: Rows = {}
    while pending:
        e, goal_coefficient = pending.pop()
        terms = {GOAL: goal_coefficient}
        for atom, c in e.terms if isinstance(e, Expr) else ():
            if atom not in numbers:
                numbers[atom] = len(numbers) + 1
                pending += [(fact, 0) for fact in _facts_of(atom)]
            terms[numbers[atom]] = c
        if not add_row(rows, terms, e.const if isinstance(e, Expr) else e):
            return -INF
    return highest_goal(rows, above)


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
            best = max(best, _linear_maximum(e, (*facts, flag - 1), best))
        elif not forked or _linear_maximum(e, facts, INF) > best:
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
