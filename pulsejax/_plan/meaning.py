"""What a value's elements are known to be, carried through pointwise operations and data movement.

Integers and booleans get an exact expression. Floats get one too while they are built from positions alone, and a
list of regions where they are constant. Masks are understood through these, however they are spelled.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from pulsejax._index import expr
from pulsejax._index.coords import Shape, T, at, at_length, coordinates, time_axes
from pulsejax._index.expr import INF, Size, atoms, both, bounds, cells, either, eq, ge, lt, select, substitute, var
from pulsejax._index.polynomial import exact_ratio
from pulsejax._index.solve import possible
from pulsejax._plan.values import Case, Meaning, Need, Value

_FILL = -9900  # -1e4, as bfloat16 rounds it
_SCALED_FILL = -1000
_MOST_CASES = 8
_MOST_ATOMS = 400
_LARGEST_WHOLE_FLOAT = 2**24


def is_integral(dtype: Any) -> bool:
    return dtype is not None and (jnp.issubdtype(dtype, jnp.integer) or dtype == bool)


def is_float(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def dtype_bounds(dtype: Any) -> tuple[float, float]:
    if dtype == bool:
        return 0, 1
    info = jnp.iinfo(dtype)
    return (info.min, info.max) if info.bits < 32 else (-INF if info.min else 0, INF)


def own_cell(value: Value, limits: tuple[float, float] | None = None) -> Size:
    return expr.cell(value.number, value.coords, *(limits or dtype_bounds(value.dtype)))


def known(when: Size, number: Any, exact: bool = True, excluded: bool = False) -> Case:
    return Case(when, number, exact, bool(number <= (_SCALED_FILL if excluded else _FILL)))


def of_scalar(number: np.ndarray) -> Meaning:
    if is_integral(number.dtype):
        return Meaning(int(number))
    if not is_float(number.dtype):
        return Meaning()
    cases = (known(1, float(number)),)
    if not abs(float(number)) < _LARGEST_WHOLE_FLOAT:
        return Meaning(cases=cases)
    near = Fraction(float(number)).limit_denominator(256)
    if np.asarray(float(near), number.dtype) != number:
        return Meaning(cases=cases)
    return Meaning(near.numerator, cases, near.denominator, None if near == float(number) else near.numerator)


def uniform(value: Value) -> Any:
    """The number that every element equals, if there is one."""
    form, cases, scale, _ = value.meaning
    if len(cases) == 1 and cases[0].when == 1 and cases[0].exact:
        return cases[0].number
    return form if isinstance(form, int) and scale == 1 else None


def cases_of(meaning: Meaning) -> tuple[Case, ...]:
    form = meaning.form
    if meaning.cases or form is None or meaning.rounded is not None or not isinstance(meaning.scale, int):
        return meaning.cases
    lo, hi = bounds(form)
    if hi - lo < 4:
        return tuple(known(eq(form, k), k / meaning.scale) for k in range(int(lo), int(hi) + 1))
    return (Case(eq(form, 0), 0.0),) if any(atom.kind == "select" for atom in atoms(form)) else ()


def tidy(meaning: Meaning) -> Meaning:
    """Merge equal cases, and forget what has grown too large to reason about."""
    merged: dict[Any, Size] = {}
    for case in meaning.cases:
        if case.when != 0 and case.number == case.number and _is_small(case.when):
            merged[case[1:]] = either(merged.get(case[1:], 0), case.when)
    cases = tuple(Case(when, *rest) for rest, when in merged.items())[:_MOST_CASES]
    if meaning.form is None or not _is_small(meaning.form):
        return Meaning(cases=cases)
    return meaning._replace(cases=cases)


def _is_small(e: Size) -> bool:
    return len(cells(e)) <= 8 and next(itertools.islice(atoms(e), _MOST_ATOMS, None), None) is None


def moved(needs: Sequence[Need]) -> Meaning:
    """The meaning of a value that copies elements, and is zero where it needs none."""
    parts = [(need, need.value.meaning) for need in needs]
    cases = [
        case._replace(when=both(need.when, at(case.when, need.value.shape, need.where)))
        for need, meaning in parts
        for case in (cases_of(meaning) if len(parts) > 1 and is_float(need.value.dtype) else meaning.cases)
    ]
    if len(parts) == 1 and is_float(needs[0].value.dtype):
        cases.append(Case(1 - needs[0].when, 0.0))
    form: Size = 0
    first = parts[0][1]
    for k, (need, meaning) in enumerate(reversed(parts)):
        if meaning.form is None or meaning.scale != first.scale or (meaning.rounded is not None and len(parts) > 1):
            return Meaning(cases=tuple(cases))
        when = 1 if k == 0 and len(parts) > 1 else need.when
        form = select(when, at(meaning.form, need.value.shape, need.where), form)
    rounded = None if first.rounded is None else at(first.rounded, needs[0].value.shape, needs[0].where)
    return Meaning(form, tuple(cases), first.scale, rounded)


def zeros_kept(need: Need) -> tuple[Case, ...]:
    """Where a linear operation is zero because this operand is, whatever is summed over."""
    summed = {a for e in need.where for a in expr.leaves(e) if a.name.startswith("r")}
    zeros = (c._replace(when=at(c.when, need.value.shape, need.where)) for c in cases_of(need.value.meaning))
    return tuple(case for case in zeros if case.number == 0 and not expr.leaves(case.when) & summed)


_COMPARISONS: dict[str, Callable[[Size, Size], Size]] = {
    "ge": ge,
    "lt": lt,
    "le": lambda a, b: ge(b, a),
    "gt": lambda a, b: lt(b, a),
    "eq": eq,
    "ne": lambda a, b: 1 - eq(a, b),
}
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "neg": lambda a: -a,
    "abs": lambda a: expr.maximum(a, -a),
    "max": expr.maximum,
    "min": expr.minimum,
    "clamp": lambda lo, a, hi: expr.clip(a, lo, hi),
}
_LOGIC: dict[str, Callable[..., Size]] = {
    "and": both,
    "or": either,
    "not": lambda a: 1 - a,
    "xor": lambda a, b: select(a, 1 - b, b),
}


def _integer_form(name: str, forms: list[Size], dtype: Any) -> Size | None:
    a, b = forms[0], forms[-1]
    if name in _COMPARISONS:
        return _COMPARISONS[name](a, b)
    if dtype == bool:
        name = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(name, name)
    if (
        name in _LOGIC
        and all(0 <= lo and hi <= 1 for lo, hi in map(bounds, forms))
        and (name != "not" or dtype == bool)
    ):
        return _LOGIC[name](*forms)
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*forms)
    if name == "mul":
        return None if expr.has_product(a * b) else a * b
    if name == "sign":
        return ge(a, 1) - lt(a, 0)
    if isinstance(b, int) and b and name in ("div", "rem"):
        return expr.truncate(a, b) if name == "div" else a - b * expr.truncate(a, b)
    if isinstance(b, int) and 0 <= b < 7 and name in ("shift_right_arithmetic", "shift_left") and dtype.kind == "i":
        return a * 2**b if name == "shift_left" else a // 2**b
    if isinstance(b, int) and b > 0 and b & (b + 1) == 0 and name == "and":
        return a % (b + 1)
    return None


def fits(form: Size, shape: Shape, dtype: Any, length: int) -> bool:
    """Whether the form stays in the dtype's range up to `length`, so that no wrap-around is lost."""
    ranges: dict[Size, Size] = {T: var("T", 0, length)}
    for axis in time_axes(shape):
        ranges[coordinates(shape)[axis]] = var(f"x{axis}", 0, max(at_length(shape[axis], length), 1))
    lo, hi = bounds(substitute(form, ranges))
    info = jnp.iinfo(jnp.int32 if not is_integral(dtype) or jnp.iinfo(dtype).bits > 32 else dtype)
    return info.min <= lo and hi <= info.max


def _real_form(name: str, operands: Sequence[Meaning]) -> Meaning:
    """Arithmetic on floats that are fractions of positions."""
    forms = [m.form for m in operands if m.form is not None]
    if len(forms) < len(operands) or not all(isinstance(m.scale, int) for m in operands):
        return Meaning()
    scales = [int(m.scale) for m in operands]  # type: ignore[arg-type]
    errors = [m.rounded for m in operands if m.rounded is not None]
    if name in _ARITHMETIC:
        scale = math.lcm(*scales)
        form = _ARITHMETIC[name](*(f * (scale // s) for f, s in zip(forms, scales, strict=True)))
        moving = [e for e in errors if not isinstance(e, int)]
        return Meaning(form, (), scale, moving[0] if moving else form if errors else None)
    if name == "mul":
        form, scale = forms[0] * forms[1], scales[0] * scales[1]
    elif name == "div" and (ratio := exact_ratio(forms[0] * scales[1], forms[1])) is not None:
        form, scale = ratio[0], ratio[1] * scales[0]
    else:
        return Meaning()
    exact = not errors and scale & (scale - 1) == 0 and any(isinstance(f, int) for f in forms)
    moving = [e for e in errors if not isinstance(e, int) and not expr.has_product(e)]
    return Meaning(form, (), scale, None if exact else moving[0] if moving else form)


def _with_unknown(name: str, position: int, case: Case, on_scores: bool) -> Case | None:
    """What a binary operation gives where only one operand is known."""
    if case.number == 0 and (name == "mul" or (name, position) == ("div", 0)):
        return None if case.when == 1 else Case(case.when, 0.0, case.exact and name == "mul")
    number = -case.number if (name, position) == ("sub", 1) else case.number
    shifted = known(case.when, number, False, case.excluded)
    # Elsewhere, or everywhere, a large constant is an offset that the data may well cancel.
    is_mask = number == -INF or (on_scores and case.when != 1)
    return shifted if name in ("add", "sub") and shifted.excluded and is_mask else None


_KEEP_EXCLUSION = ("add", "sub", "mul", "div", "convert_element_type", "exp", "exp2", "logistic", "reduce_precision")


def _cases(name: str, operands: Sequence[Meaning], evaluate: Callable[..., Any], on_scores: bool) -> list[Case]:
    lists = [cases_of(m) for m in operands]
    found = []
    for combination in itertools.islice(itertools.product(*lists), 64):
        when = both(*(case.when for case in combination))
        vague = [case for case in combination if not case.exact and case.number != 0]
        if when != 0 and (not vague or name in _KEEP_EXCLUSION):
            number = evaluate(*(case.number for case in combination))
            case = known(when, number, all(c.exact for c in combination), any(c.excluded for c in combination))
            if not vague or case.excluded or (number == 0 and len(combination) == 1):
                found.append(case)
    for position, cases in enumerate(lists if len(lists) == 2 else ()):
        for case in filter(None, (_with_unknown(name, position, case, on_scores) for case in cases)):
            found.append(case._replace(when=both(case.when, 1 - either(*(c.when for c in found)))))
    return found


def _cover_all(cases: Sequence[Case]) -> bool:
    return not possible(1 - either(*(case.when for case in cases)))


class Pointwise:
    """The meaning of one pointwise result. `evaluate` applies the operation to numbers; `long` is a long input."""

    def __init__(
        self,
        name: str,
        result: Value,
        meanings: Sequence[Meaning],
        evaluate: Callable[..., Any],
        integral: bool,
        long: int,
    ) -> None:
        self.name, self.result, self.evaluate = name, result, evaluate
        self.meanings, self.integral, self.long = meanings, integral, long
        self.assumed_small: Size | None = None  # rounding was taken to be negligible, which bounds this

    @functools.cached_property
    def meaning(self) -> Meaning:
        if self.integral:
            return self._of_integers()
        cases = _cases(self.name, self.meanings, self.evaluate, len(self.result.axes) > 1)
        if is_integral(self.result.dtype):
            return Meaning(self._integer_of_floats(cases))
        if len(cases) == 1 and cases[0].when == 1 and cases[0].exact:
            return of_scalar(np.asarray(cases[0].number, self.result.dtype))
        if self.result.dtype not in (np.float32, np.float64):
            return Meaning(cases=tuple(cases))
        if self.name in ("convert_element_type", "floor", "ceil"):
            real = self.meanings[0] if self.name == "convert_element_type" else Meaning(self._whole())
        else:
            real = _real_form(self.name, self.meanings)
        if real.form is not None and real.rounded is None and not _cover_all(cases):
            return real._replace(cases=())  # the form says more
        return real._replace(cases=tuple(self._clamped_region() or cases))

    def _of_integers(self) -> Meaning:
        forms = [m.form for m in self.meanings if m.form is not None]
        dtype, shape = self.result.dtype, self.result.shape
        if self.name != "convert_element_type":
            form = _integer_form(self.name, forms, dtype)
            wraps = self.name in ("add", "sub", "mul", "neg", "shift_left") and dtype != bool
            return Meaning(None if form is None or (wraps and not fits(form, shape, dtype, self.long)) else form)
        (form,) = forms
        if dtype == bool:
            return Meaning(1 - eq(form, 0))
        if is_integral(dtype) or dtype in (np.float32, np.float64):
            return Meaning(form if fits(form, shape, dtype, self.long) else None)
        cases = cases_of(self.meanings[0]) if is_float(dtype) else ()
        return Meaning(cases=tuple(known(case.when, self.evaluate(case.number)) for case in cases))

    def _whole(self) -> Size | None:
        """The operand rounded to an integer. One that is itself rounded may fall either side of a tie."""
        form, _, scale, rounded = self.meanings[0]
        if form is None or not isinstance(scale, int):
            return None
        if rounded is not None:
            if not isinstance(form, expr.Expr):
                return None
            self.assumed_small = rounded

        def whole(e: Size) -> Size:
            return {"floor": e // (2 * scale), "ceil": -(-e // (2 * scale))}.get(self.name, expr.truncate(e, 2 * scale))

        if rounded is None:
            return whole(2 * form)
        lo, hi = whole(2 * form - 1), whole(2 * form + 1)
        return expr.clip(own_cell(self.result, (-INF, INF)), lo, hi) if possible(lt(lo, hi)) else lo

    def _margin(self) -> tuple[Size, bool] | None:
        """The first operand less the second, scaled to an integer, and whether that is exact."""
        gap = _real_form("sub", self.meanings)
        if gap.form is None or (gap.rounded is not None and len(self.result.axes) < 2):
            return None
        self.assumed_small = gap.rounded
        return gap.form, gap.rounded is None

    def _clamped_region(self) -> list[Case]:
        """`max(0, x)` for a rounded x is exactly 0 where x is below it by a margin."""
        rounded = any(m.rounded is not None and not isinstance(m.form, int) for m in self.meanings)
        if self.name != "max" or not rounded or not (margin := self._margin()):
            return []
        sides = zip(self.meanings, (margin[0], -margin[0]), strict=True)
        return [Case(ge(gap, 1), 0.0) for meaning, gap in sides if meaning.form == 0]

    def _integer_of_floats(self, cases: list[Case]) -> Size | None:
        if self.name in _COMPARISONS and (margin := self._margin()):
            form = _COMPARISONS[self.name](margin[0], 0)
            return form if margin[1] else select(eq(margin[0], 0), own_cell(self.result), form)
        if self.name == "convert_element_type" and self.result.dtype != bool and (whole := self._whole()) is not None:
            return whole if fits(whole, self.result.shape, self.result.dtype, self.long) else None
        # Where a weight is only assumed to be 0 it may be NaN or up to 1, but it is never infinite.
        never = self.name == "eq" and any(m.cases and m.cases[0][:2] in ((1, INF), (1, -INF)) for m in self.meanings)
        cases = [case for case in cases if case.exact or never]
        if not cases:
            return None
        complete = _cover_all(cases)
        form = int(cases[-1].number) if complete else own_cell(self.result)
        for case in cases[:-1] if complete else cases:
            form = select(case.when, int(case.number), form)
        return form
