"""Carry facts through data movement and pointwise primitives."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pulsejax._facts import floats, integers, masks
from pulsejax._facts.bounds import float_bounds
from pulsejax._facts.scope import Scope
from pulsejax._index.coords import at
from pulsejax._index.expr import INF, Size, both, select
from pulsejax._ir.monoids import is_float, is_integral
from pulsejax._ir.values import Case, Facts, Need, Ramp, Value


def of_scalar(number: np.generic | np.ndarray, scope: Scope) -> Facts:
    if is_integral(number.dtype):
        return Facts(int(number))
    if not is_float(number.dtype):
        return Facts()
    return Facts(ramp=floats.of_number(float(number), number.dtype, scope), cases=(masks.known(1, float(number)),))


def moved(needs: Sequence[Need]) -> Facts:
    """Of a value that copies elements, and is zero where it needs none."""
    dtype, facts = needs[0].value.dtype, [need.value.facts for need in needs]

    def joined(forms: Sequence[Size]) -> Size:
        form: Size = 0
        for need, own in reversed(list(zip(needs, forms, strict=True))):
            is_default = need is needs[-1] and len(needs) > 1
            form = select(1 if is_default else need.when, at(own, need.value.shape, need.where), form)
        return form

    if is_integral(dtype):
        form = joined([x.integer for x in facts if x.integer is not None])
        may_wrap = any(x.unwrapped is not None for x in facts)
        return Facts(form, joined([integers.unwrapped(x) for x in facts]) if may_wrap else None)
    if not is_float(dtype):
        return Facts()
    cases = [
        case._replace(when=both(need.when, at(case.when, need.value.shape, need.where)))
        for need, x in zip(needs, facts, strict=True)
        for case in (masks.cases_of(x) if len(needs) > 1 else x.cases)
    ]
    cases += [Case(1 - needs[0].when, 0.0)] if len(needs) == 1 else []
    ramps = [x.ramp for x in facts if x.ramp is not None]
    if len(ramps) < len(needs):
        return Facts(cases=tuple(cases))
    scale = math.lcm(*(x.scale for x in ramps))
    form = joined([x.form * (scale // x.scale) for x in ramps])
    return Facts(ramp=Ramp(form, scale, np.max([x.error for x in ramps], 0)), cases=tuple(cases))


def pointwise(name: str, result: Value, facts: Sequence[Facts], evaluate: Callable[..., float], scope: Scope) -> Facts:
    """`facts` are those of the result's operands, and `evaluate` applies the primitive to numbers."""
    operands, dtype = result.operands, result.dtype
    if not all(is_float(x.dtype) or is_integral(x.dtype) for x in (result, *operands)):
        return Facts()
    if all(is_integral(x.dtype) for x in operands):
        forms = [x.integer for x in facts if x.integer is not None]
        if is_integral(dtype):
            return Facts(integers.infer(name, operands, forms, dtype, scope))
        if name != "convert_element_type":
            return Facts()
        if floats.has_ramps(dtype):
            return Facts(ramp=floats.of_integers(forms[0], result.shape, dtype, scope))
        return Facts(cases=tuple(masks.known(case.when, evaluate(case.number)) for case in masks.cases_of(facts[0])))
    cases = masks.infer(name, facts, evaluate, on_band=len(result.axes) > 1)
    ramps = [x.ramp for x in facts if x.ramp is not None]
    ramps = ramps if len(ramps) == len(facts) else []
    if is_integral(dtype):
        return Facts(_integer_of_floats(name, result, facts, ramps, cases, scope))
    if len(cases) == 1 and cases[0].when == 1 and cases[0].exact:
        return of_scalar(np.asarray(cases[0].number, dtype), scope)
    ramp = floats.infer(name, ramps, result, scope) if ramps and floats.has_ramps(dtype) else None
    if ramp is not None and not ramp.error.any() and not masks.cover_all(cases):
        return Facts(ramp=ramp)  # it says more
    region = floats.clamped_region(ramps, result, scope) if name == "max" else []
    return Facts(ramp=ramp, cases=tuple(region or cases))


def _integer_of_floats(
    name: str, result: Value, facts: Sequence[Facts], ramps: Sequence[Ramp], cases: Sequence[Case], scope: Scope
) -> Size | None:
    is_cast = name == "convert_element_type" and result.dtype != bool
    limits = integers.dtype_bounds(result.dtype)
    if ramps and name in integers.COMPARISONS and (form := floats.compared(name, ramps, result, scope)) is not None:
        return form
    if ramps and is_cast and (form := floats.as_integer(ramps[0], result, scope)) is not None:
        if scope.stays_within(form, result.shape, limits) == INF:  # out of range a cast saturates; it does not wrap
            return form
    # Where a weight is only assumed to be 0 it may be NaN or up to 1, but it is never infinite.
    with_infinity = name == "eq" and any(x.cases and x.cases[0][:2] in ((1, INF), (1, -INF)) for x in facts)
    cases = [case for case in cases if case.exact or with_infinity]
    if cases and masks.cover_all(cases):
        form, cases = int(cases[-1].number), cases[:-1]
    elif is_cast:
        lo, hi = (math.trunc(min(max(x, limits[0]), limits[1])) for x in float_bounds(result.operands[0]))
        form = integers.own_cell(result, (min(lo, 0), max(hi, 0)))  # NaN converts to 0
    else:
        form = integers.own_cell(result)
    for case in cases:
        form = select(case.when, int(case.number), form)
    return form


def tidied(facts: Facts, value: Value, scope: Scope) -> Facts:
    """Forget what has grown too large to reason about, and check an integer against its dtype."""
    if is_integral(value.dtype):
        form, hoped = (e if e is not None and masks.is_small(e) else None for e in (facts.integer, facts.unwrapped))
        if hoped is None:
            return integers.settled(form, value, scope)
        best = integers.settled(hoped, value, scope)  # a selection may leave out what wraps around
        return (
            best if best.integer is hoped else integers.settled(form, value, scope)._replace(unwrapped=best.unwrapped)
        )
    ramp = facts.ramp
    is_useful = ramp is not None and ramp.error[0] < INF and masks.is_small(ramp.form)
    return Facts(ramp=ramp if is_useful else None, cases=masks.merged(facts.cases))
