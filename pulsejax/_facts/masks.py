"""The regions in which a float is constant. Masks are understood through these, however they are spelled."""

import itertools
from collections.abc import Callable, Sequence

from pulsejax._index.coords import at
from pulsejax._index.expr import INF, Size, atoms, both, bounds, cells, either, eq, leaves
from pulsejax._index.solve import possible
from pulsejax._ir.values import Case, Facts, Need, Value

_FILL = -9900  # -1e4, as bfloat16 rounds it
_SCALED_FILL = -1000
_MOST_CASES = 8
_MOST_ATOMS = 400
_KEEP_EXCLUSION = ("add", "sub", "mul", "div", "convert_element_type", "exp", "exp2", "logistic", "reduce_precision")
_BLIND_TO_SIGNED_ZERO = "add sub mul neg abs max min exp convert_element_type eq ne lt le gt ge".split()


def known(when: Size, number: float, exact: bool = True, excluded: bool = False) -> Case:
    return Case(when, number, exact, bool(number <= (_SCALED_FILL if excluded else _FILL)))


def uniform(value: Value) -> float | None:
    """The number that every element equals, if there is one."""
    cases = cases_of(value.facts)
    return cases[0].number if len(cases) == 1 and cases[0].when == 1 and cases[0].exact else None


def cases_of(facts: Facts) -> tuple[Case, ...]:
    """Those that are listed, or else those of an exact expression with few values."""
    if facts.cases:
        return facts.cases
    if facts.integer is not None:
        form, scale = facts.integer, 1
    elif facts.ramp is not None and not facts.ramp.error.any():
        form, scale = facts.ramp.form, facts.ramp.scale
    else:
        return ()
    lo, hi = bounds(form)
    if hi - lo < 4:
        return tuple(known(eq(form, k), k if scale == 1 else k / scale) for k in range(int(lo), int(hi) + 1))
    return (Case(eq(form, 0), 0),) if any(atom.kind == "select" for atom in atoms(form)) else ()


def is_small(e: Size) -> bool:
    """Whether it is still worth reasoning about."""
    return len(cells(e)) <= 8 and next(itertools.islice(atoms(e), _MOST_ATOMS, None), None) is None


def merged(cases: Sequence[Case]) -> tuple[Case, ...]:
    regions: dict[tuple[float, bool, bool], Size] = {}
    for when, number, exact, excluded in cases:
        if when != 0 and number == number and is_small(when):
            regions[number, exact, excluded] = either(regions.get((number, exact, excluded), 0), when)
    return tuple(Case(when, *rest) for rest, when in regions.items())[:_MOST_CASES]


def cover_all(cases: Sequence[Case]) -> bool:
    return not possible(1 - either(*(case.when for case in cases)))


def zeros_kept(need: Need, result: Sequence[Size]) -> tuple[Case, ...]:
    """Where a linear operation is zero because this operand is, whatever is summed over."""
    summed = {atom for e in need.where if e not in result for atom in leaves(e)}
    zeros = (c._replace(when=at(c.when, need.value.shape, need.where)) for c in cases_of(need.value.facts))
    return tuple(case for case in zeros if case.number == 0 and not leaves(case.when) & summed)


def union_of_zeros(cases: Sequence[Case]) -> Facts:
    """Of regions that may overlap."""
    exact = either(*(case.when for case in cases if case.exact))
    assumed = both(either(*(case.when for case in cases if not case.exact)), 1 - exact)
    return Facts(cases=(Case(exact, 0.0), Case(assumed, 0.0, False)))


def infer(name: str, operands: Sequence[Facts], evaluate: Callable[..., float], on_band: bool) -> list[Case]:
    """The cases of a pointwise primitive, which `evaluate` applies to numbers."""
    lists = [cases_of(facts) for facts in operands]
    found = []
    for combination in itertools.islice(itertools.product(*lists), 64):
        when = both(*(case.when for case in combination))
        if name in ("eq", "ne"):  # a score plus -inf is -inf, as its mask means
            combination = tuple(case._replace(exact=case.exact or case.number == -INF) for case in combination)
        vague = [case for case in combination if not case.exact and case.number != 0]
        if when == 0 or (vague and name not in _KEEP_EXCLUSION):
            continue
        may_flip = name not in _BLIND_TO_SIGNED_ZERO
        signs = ([0.0, -0.0] if may_flip and case.number == 0 else [case.number] for case in combination)
        number, *others = (evaluate(*numbers) for numbers in itertools.product(*signs))
        case = known(when, number, all(c.exact for c in combination), any(c.excluded for c in combination))
        is_weight = number == 0 and len(combination) == 1
        if all(other == number for other in others) and (not vague or case.excluded or is_weight):
            found.append(case)
    for position, cases in enumerate(lists if len(lists) == 2 else ()):
        for case in filter(None, (_with_unknown(name, position, case, on_band) for case in cases)):
            found.append(case._replace(when=both(case.when, 1 - either(*(c.when for c in found)))))
    return found


def _with_unknown(name: str, position: int, case: Case, on_band: bool) -> Case | None:
    """What a binary operation gives where only one operand is known."""
    if case.number == 0 and (name == "mul" or (name, position) == ("div", 0)):
        return None if case.when == 1 else Case(case.when, 0.0, case.exact and name == "mul")
    number = -case.number if (name, position) == ("sub", 1) else case.number
    shifted = known(case.when, number, False, case.excluded)
    # Elsewhere, or everywhere, a large constant is an offset that the data may well cancel.
    is_mask = number == -INF or (on_band and case.when != 1)
    return shifted if name in ("add", "sub") and shifted.excluded and is_mask else None
