"""A finite mask fill leaves a key out only while the scores cannot outweigh it. These checks bound the scores.

The keys in question are never computed: they lie outside every tile, some in the future. So the bound comes from
interval arithmetic over the band, in which a stream stands for its extremes so far and a product of queries and keys
for the product of their largest norms. By the end of the stream that has covered every pair of frames.

A masked score must stay under 3/4 of the fill, and `rows.py` keeps each row's maximum above 1/2 of it. The quarter
between them is far more than any float needs to round a weight to zero.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from pulsejax._define import totals
from pulsejax._errors import PulsifyError, Reason
from pulsejax._facts import masks
from pulsejax._facts.bounds import RANGES, float_bounds
from pulsejax._index.coords import Shape, T, at, coordinates, inside
from pulsejax._index.expr import INF, Size, both, cells, either, of_atom, substitute
from pulsejax._index.solve import greatest, possible
from pulsejax._ir.monoids import Monoid, is_float
from pulsejax._ir.nodes import Contract, Fold, Total
from pulsejax._ir.ops import Elapsed, Final, Index, Map, Reduce, View, is_made_by, primitive_of
from pulsejax._ir.steps import Check, Flag
from pulsejax._ir.values import Case, Need, Value, all_of, ancestors
from pulsejax._plan.maker import Maker

Number: TypeAlias = float | Value  # known now, or a float32 scalar that a step computes

_NO_WEIGHT = -240.0  # its exponential is lost beside any weight that float64 rounding would keep in a softmax
_RISING: dict[str, Callable[..., float]] = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
}
_STATIC: dict[str, Callable[..., float]] = {
    "add": np.add,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.fmax,
    "min": np.fmin,
    **_RISING,
}


def check_fills(b: Maker, outputs: Sequence[Value]) -> list[Check]:
    bounds, checks = _Bounds(b), []
    for value in ancestors(outputs):
        is_maximum = isinstance(value.op, Reduce) and value.op.fill is not None
        if not (is_maximum or (len(value.axes) > 1 and is_made_by(value, "exp", "exp2", "logistic"))):
            continue
        scores, b.eqn = value.operands[0], value.eqn
        assumed = [case for case in scores.facts.cases if case.excluded and not case.exact and case.number > -INF]
        if not assumed or not possible(region := _outside_every_tile(b, scores, assumed)):
            continue
        level = 0.75 * max(case.number for case in assumed) if is_maximum else _NO_WEIGHT
        highest = bounds.upper(scores, scores.coords, region, 1)
        if isinstance(highest, Value):
            outweighs = b.pointwise("gt", highest, b.scalar(level, np.float32), dtype=bool)
            checks.append(Check(outweighs, Flag.FILL_OUTWEIGHED))
        elif highest > level:
            raise PulsifyError(
                "nothing bounds these scores, so they may outweigh the mask's fill, and then masked keys count.",
                Reason.FUTURE,
                [value.line],
                "Mask with jnp.where(mask, scores, -jnp.inf).",
            )
        bounds.checked[scores] = level
    return checks


def _outside_every_tile(b: Maker, scores: Value, assumed: Sequence[Case]) -> Size:
    """A key that only the data masks is still in the tile, where the user's own arithmetic decides."""
    masked = b.refine(either(*(case.when for case in scores.facts.cases if case.excluded)))
    extremes: list[dict[Size, Size]] = [
        {of_atom(a): int(a.lo) for a in cells(masked)},
        {of_atom(a): int(a.hi) for a in cells(masked)},
    ]
    by_fill = b.refine(either(*(case.when for case in assumed)))
    return both(b.given(scores.shape), by_fill, *(substitute(masked, data) for data in extremes))


class _Bounds:
    def __init__(self, b: Maker) -> None:
        self.b = b
        self.checked: dict[Value, float] = {}  # scores, and what a check holds their masked part under
        self.upper = functools.cache(self._upper)

    def apply(self, name: str, *numbers: Number) -> Number:
        known = [x for x in numbers if not isinstance(x, Value)]
        if len(known) == len(numbers):
            with np.errstate(all="ignore"):
                return 0.0 if name == "mul" and 0 in known else float(_STATIC[name](*known))
        others = [x for x in numbers if isinstance(x, Value)]
        if known == [{"add": 0, "mul": 1, "max": -INF, "min": INF}.get(name)]:
            return others[0]
        if (name, known) in (("add", [INF]), ("max", [INF]), ("mul", [0])):
            return known[0]
        operands = [x if isinstance(x, Value) else self.b.scalar(x, np.float32) for x in numbers]
        return self.b.once((name, *operands), lambda: self.b.pointwise(name, *operands))

    def fold(self, name: str, numbers: Sequence[Number], start: Number) -> Number:
        return functools.reduce(functools.partial(self.apply, name), numbers, start)

    def _upper(self, value: Value, index: Shape, given: Size, sign: int) -> Number:
        """An upper bound of `sign * value[index]` where `given` holds."""
        value = self.b.opened.get(value, value)
        if sign > 0 and value in self.checked and index == value.coords:
            return self.checked[value]
        cases = [(self.b.refine(at(c.when, value.shape, index)), c) for c in masks.cases_of(value.facts) if c.exact]
        if cases and not possible(given, 1 - either(*(when for when, _ in cases))):
            return max((sign * case.number for when, case in cases if possible(given, when)), default=-INF)
        if isinstance(value.op, Reduce) and value.op.fill is not None and sign < 0:
            return -value.op.fill / 2
        if isinstance(value.op, Index) and not value.op.data:
            return self._of_positions(sign * at(value.op.formula, value.shape, index), given)
        if (known := max(sign * x for x in float_bounds(value))) < INF and not value.facts.cases:
            return known
        if not value.timed or (value.data and len(value.axes) < 2 and not _is_near_a_maximum(value)):
            return self._measured(self.b.cast(value, np.float32), sign)
        needs = [need for need in value.needs_at(index, given) if possible(given, need.when)]
        return self._of_operation(value, needs, given, sign)

    def _of_positions(self, e: Size, given: Size) -> Number:
        if (known := greatest(e, given)) < INF:
            return known
        for rate in (2**k for k in range(31)):
            if (offset := greatest(e - rate * T, given)) < INF:
                elapsed = self.b.once(Elapsed, lambda: self.b.add(Elapsed(()), (), np.dtype(np.float32)))
                return self.apply("add", self.apply("mul", elapsed, float(rate)), offset)
        return INF

    def _measured(self, x: Value, sign: int) -> Value:
        """The extreme of a constant, or of a stream so far. A NaN under a mask may be left out."""

        def measure() -> Value:
            b, node = self.b, Fold(Monoid.MAX, tuple(range(len(x.shape))))
            y = x if sign > 0 else b.pointwise("neg", x)
            y = b.pointwise("select_n", b.pointwise("eq", y, y, dtype=bool), b.scalar(-INF, y.dtype), y, dtype=y.dtype)
            if not y.axes:
                return b.add(Map((all_of(y),), node), (), y.dtype)
            carry = totals.carry_of(Monoid.MAX, (), y.dtype)
            running = b.recur(Total(Monoid.MAX, node, y.axes), [y], y.shape[y.axes[0]], carry)
            return b.add(Final((all_of(running),), so_far=True), (), y.dtype)

        return self.b.once(("extreme", x, sign), measure)

    def _of_operation(self, value: Value, needs: Sequence[Need], given: Size, sign: int) -> Number:
        def of(need: Need, sign: int) -> Number:
            return self.upper(
                need.value, need.where, both(given, need.when, inside(need.where, need.value.shape)), sign
            )

        def size(need: Need) -> Number:
            return self.apply("max", of(need, 1), of(need, -1))

        op, primitive = value.op, primitive_of(value)
        name, node = primitive.name if primitive else None, op.node if isinstance(op, Map) else None
        if op.moves or name == "select_n":
            copied = needs[1:] if name == "select_n" else needs
            zero = 0.0 if isinstance(op, View) and op.zeroed else -INF
            return self.fold("max", [of(need, sign) for need in copied], zero)
        if isinstance(op, View) or name in ("gather", "convert_element_type", "reduce_precision"):
            return of(needs[0], sign)
        if name in ("add", "sub", "neg"):
            signs = {"add": (sign, sign), "sub": (sign, -sign), "neg": (-sign,)}[name]
            return self.fold("add", [of(need, own) for need, own in zip(needs, signs, strict=True)], 0.0)
        if name in ("max", "min"):
            return self.apply("max" if (name == "max") == (sign > 0) else "min", *(of(need, sign) for need in needs))
        if name in ("abs", "square") or (primitive and primitive.eqn and primitive.eqn.params.get("y") == 2):
            return 0.0 if sign < 0 else size(needs[0]) if name == "abs" else self.apply("mul", *[size(needs[0])] * 2)
        if name in RANGES:
            return max(sign * x for x in RANGES[name])
        if name in _RISING:
            return self.apply("mul", self.apply(name, self.apply("mul", of(needs[0], sign), float(sign))), float(sign))
        if name in ("mul", "div"):
            for k, need in enumerate(needs):
                if (factor := masks.uniform(need.value)) and (name, k) != ("div", 0):
                    scaled = of(needs[1 - k], sign if factor > 0 else -sign)
                    return self.apply("mul", scaled, abs(factor if name == "mul" else 1 / factor))
            ends = [[self.apply("mul", of(need, side), float(side)) for side in (-1, 1)] for need in needs]
            if name == "div":  # a divisor that may be zero, or negative, gives no bound
                ends[1] = [self.apply("div", 1.0, self.apply("max", end, 0.0)) for end in ends[1]]
            corners = [self.apply("mul", self.apply("mul", x, y), float(sign)) for x in ends[0] for y in ends[1]]
            return self.fold("max", corners, -INF)
        if isinstance(node, Fold) and node.monoid in (Monoid.SUM, Monoid.MAX, Monoid.MIN):
            terms = _count(needs[0].value, node.axes) if node.monoid is Monoid.SUM else 1
            return self.apply("mul", of(needs[0], sign), float(terms))
        if isinstance(node, Contract):
            norms = []
            for need, axes in zip(needs, node.contracted, strict=True):
                x = need.value
                is_measurable = is_float(x.dtype) and (not x.timed or (x.data and len(x.axes) == 1))
                norms.append(
                    self._norm(x, axes) if is_measurable else self.apply("mul", size(need), _count(x, axes) ** 0.5)
                )
            return self.apply("mul", *norms)
        return self._measured(self.b.cast(value, np.float32), sign) if value.data and len(value.axes) < 2 else INF

    def _norm(self, x: Value, axes: Sequence[int]) -> Number:
        def squares() -> Value:
            b, wide = self.b, self.b.cast(x, np.float32)
            shape = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
            kept = iter(coordinates(shape))
            where = tuple(r if axis in axes else next(kept) for axis, r in enumerate(all_of(x).where))
            op = Map((Need(b.pointwise("mul", wide, wide), where),), Fold(Monoid.SUM, tuple(axes)))
            return b.add(op, shape, wide.dtype)

        return self.apply(
            "sqrt", self.apply("max", self._measured(self.b.once(("squares", x, tuple(axes)), squares), 1), 0.0)
        )


def _count(x: Value, axes: Sequence[int]) -> int:
    return math.prod(n for axis in axes if isinstance(n := x.shape[axis], int))


def _is_near_a_maximum(value: Value, steps: int = 8) -> bool:
    """Whether it is a few steps from a row's maximum, of which more is known than its extremes would show."""
    if isinstance(value.op, Reduce):
        return value.op.fill is not None
    is_followed = value.op.moves or is_made_by(value, "max", "select_n", "add", "convert_element_type")
    return steps > 0 and is_followed and any(_is_near_a_maximum(x, steps - 1) for x in value.operands)
