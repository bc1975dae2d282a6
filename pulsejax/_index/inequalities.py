"""Systems of linear inequalities over the integers: Fourier-Motzkin elimination, tightened by the Omega test."""

import itertools
import math
from collections.abc import Iterator

# A row says that the sum of coefficient * unknown, plus the constant, is not negative. Unknowns are numbered.
Terms = tuple[tuple[int, int], ...]
Rows = dict[Terms, int]

GOAL = 0
_MOST_ROWS = 2000
_MOST_STEPS = 150  # of tightening one bound; past that it stays loose


def _negated(terms: Terms) -> Terms:
    return tuple((unknown, -c) for unknown, c in terms)


def add_row(rows: Rows, terms: dict[int, int], const: int) -> bool:
    """Add a row, tightened to integers. False if it cannot hold."""
    common = math.gcd(*terms.values())
    if common == 0:
        return const >= 0
    key = tuple(sorted((unknown, c // common) for unknown, c in terms.items() if c))
    rows[key] = min(const // common, rows.get(key, const // common))
    return rows[key] + rows.get(_negated(key), math.inf) >= 0


def _easiest(rows: Rows, kept: int | None) -> tuple[int, bool] | None:
    """The unknown to eliminate next, and whether that is exact: it is with unit coefficients on one side."""
    signs: dict[int, tuple[list[int], list[int]]] = {}
    for unknown, c in itertools.chain.from_iterable(rows):
        if unknown != kept:
            lower, upper = signs.setdefault(unknown, ([], []))
            (lower if c > 0 else upper).append(abs(c))
    costs = [(min(max(a, default=1), max(b, default=1)), len(a) * len(b), u) for u, (a, b) in signs.items()]
    return (min(costs)[2], min(costs)[0] == 1) if costs else None


def _shadow(rows: Rows, unknown: int, dark: bool = False) -> Rows | None:
    """What holds of the others if `unknown` has a rational value; if `dark`, what ensures it an integer one."""
    lower: list[tuple[int, dict[int, int], int]] = []
    upper: list[tuple[int, dict[int, int], int]] = []
    kept: Rows = {}
    for terms, const in rows.items():
        row = dict(terms)
        if (c := row.pop(unknown, 0)) == 0:
            kept[terms] = const
        else:
            (lower if c > 0 else upper).append((abs(c), row, const))
    for (a, first, first_const), (b, second, second_const) in itertools.product(lower, upper):
        merged = {u: b * first.get(u, 0) + a * second.get(u, 0) for u in first.keys() | second.keys()}
        room = (a - 1) * (b - 1) if dark else 0
        if not add_row(kept, merged, b * first_const + a * second_const - room):
            return None
    return kept


def highest_goal(rows: Rows, above: float) -> float:
    """An upper bound on the goal; -inf if the rows cannot hold. A bound not `above` this is not worth tightening."""
    left, exact = rows, True
    while choice := _easiest(left, GOAL):
        if len(left) > _MOST_ROWS:
            return math.inf
        if (shadow := _shadow(left, choice[0])) is None:
            return -math.inf
        left, exact = shadow, exact and choice[1]
    bound, steps = left.get(((GOAL, -1),), math.inf), itertools.count()
    if exact or not above < bound < math.inf:
        return bound
    if not _solvable(rows, steps):
        return -math.inf
    while bound > above and not _solvable(_with(rows, [({GOAL: 1}, -int(bound))]), steps):
        bound -= 1
    return bound


def _with(rows: Rows, more: list[tuple[dict[int, int], int]]) -> Rows | None:
    rows = dict(rows)
    return rows if all(add_row(rows, terms, const) for terms, const in more) else None


def _solvable(rows: Rows | None, steps: Iterator[int]) -> bool:
    """Whether integers satisfy the rows. Out of steps, the answer is yes."""
    if next(steps) > _MOST_STEPS or (rows is not None and len(rows) > _MOST_STEPS):
        return True
    if rows is None or (choice := _easiest(rows, None)) is None:
        return rows is not None
    for terms, const in rows.items():
        if rows.get(_negated(terms)) == -const:
            return _solvable(_substituted(rows, dict(terms), const), steps)
    unknown, exact = choice
    if not _solvable(_shadow(rows, unknown), steps):
        return False
    if exact or _solvable(_shadow(rows, unknown, dark=True), steps):
        return True
    # Any other solution lies close to one of the unknown's lower bounds.
    most = max(-dict(terms).get(unknown, 0) for terms in rows)
    return any(
        _solvable(_with(rows, [(dict(terms), const - gap), (dict(_negated(terms)), gap - const)]), steps)
        for terms, const in rows.items()
        if (a := dict(terms).get(unknown, 0)) > 0
        for gap in range((a * most - a - most) // most + 1)
    )


def _substituted(rows: Rows, equation: dict[int, int], const: int) -> Rows | None:
    """Use an equation to remove an unknown, or else, by a step of Euclid's algorithm, to shrink its coefficients."""
    unknown, a = min(equation.items(), key=lambda term: abs(term[1]))
    shift = {u: -(c // a) for u, c in equation.items() if abs(a) == 1 or u != unknown}
    moved = []
    for terms, row_const in rows.items():
        row = dict(terms)
        k = row.get(unknown, 0)
        changed = {u: row.get(u, 0) + k * shift.get(u, 0) for u in row.keys() | shift.keys()}
        moved.append((changed, row_const - k * (const // a)))
    return _with({}, moved)
