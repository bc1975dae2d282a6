"""The best elements along an axis: within a frame, among the keys that a mask leaves, or over all of time."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from pulsejax._errors import Reason
from pulsejax._facts import integers, masks
from pulsejax._facts.scope import LARGEST_POSITION
from pulsejax._index.coords import at, coordinates
from pulsejax._index.expr import INF, Size, bounds, cells, either, eq, minimum, of_atom, select, substitute
from pulsejax._ir import ops
from pulsejax._ir.monoids import Monoid, is_integral
from pulsejax._ir.nodes import Answer, Rank, traced
from pulsejax._ir.ops import KEY, Map
from pulsejax._ir.steps import Check, Flag
from pulsejax._ir.values import Facts, Need, Value
from pulsejax._plan.builder import Builder, Table
from pulsejax._rules import summary
from pulsejax._rules.axes import off_time
from pulsejax._rules.contract import reducing
from pulsejax._rules.indexing import either_of
from pulsejax._rules.movement import replaced
from pulsejax._trace.graph import Eqn

rule = Table()

_MOST_DATA_MASKS = 3


@rule(
    "argmax argmin",
    "Streams within a frame, and over the keys that a mask leaves. Over all of time it is a summary.",
    knows="axes index_dtype",
)
def _argmax(b: Builder, eqn: Eqn, x: Value) -> Value:
    (axis,), (out,) = eqn.params["axes"], eqn.outputs
    if isinstance(size := x.shape[axis], int):
        op = Map((reducing(x, [axis]),), traced(eqn))
        return b.add(op, out.shape, out.dtype, lambda value: Facts(integers.own_cell(value, (0, size - 1))))
    if out.dtype.itemsize < 4:  # offline, ties go to the lowest index after it has wrapped around
        raise b.refusal(f"{eqn.name} along time overflows {out.dtype}.", Reason.NO_RULE, "Ask for int32 indices.")
    if len(x.axes) == 1:
        return summary.position_of_best(b, eqn, x)
    _, keys = _over_keys(b, eqn, reducing(x, [axis]), 1)
    return keys


@rule(
    "top_k",
    "Streams within a frame, and over the keys that a mask leaves. Along all of time it needs the whole future.",
    knows="axis is_stable k",
)
def _top_k(b: Builder, eqn: Eqn, x: Value) -> list[Value]:
    axis, count = eqn.params["axis"], eqn.params["k"]
    if axis not in x.axes or len(x.axes) == 1 or not isinstance(count, int):
        return off_time(b, eqn, [x], [axis], "Cut the signal into frames, and sort within each.")
    if not eqn.params.get("is_stable", True):
        raise b.refusal("this top_k over keys breaks ties in no fixed order.", Reason.NO_RULE, "Pass is_stable=True.")
    return _over_keys(b, eqn, Need(x, replaced(x.coords, axis, KEY)), count)


def _over_keys(b: Builder, eqn: Eqn, need: Need, count: int) -> list[Value]:
    """The `count` best scores of each query, and their keys."""
    x, axis, shape = need.value, need.where.index(KEY), eqn.outputs[0].shape
    monoid, size = Monoid.MIN if eqn.name == "argmin" else Monoid.MAX, x.shape[axis]
    fill, masked = _mask(b, monoid, x)
    live = at(1 - masked, x.shape, need.where)
    # XLA may round a scaled fill otherwise than the facts do, and a masked key must tie with it exactly.
    scores = either_of(b, 1 - masked, x, b.scalar(fill, x.dtype))

    def ranked(answer: Answer, dtype: Any, facts: Callable[[Value], Facts] | None = None) -> Value:
        (key,) = coordinates((size,))
        # Positions that stop at `count` let the clock repeat.
        keys = b.index(key if answer is Answer.KEYS else minimum(key, count), (size,))
        needs = [Need(scores, need.where), Need(keys, (KEY,))]
        node = Rank(eqn.name, axis, count, fill, answer)
        return b.add(ops.reduction(monoid, node, needs, size, live, None), shape, np.dtype(dtype), facts)

    def reach(keys: Value) -> Facts:
        key = integers.own_cell(keys, (0, LARGEST_POSITION))
        return Facts(select(substitute(_for_any_data(live), {KEY: key}), key, minimum(key, count - 1)))

    results = [ranked(Answer.SCORES, x.dtype), ranked(Answer.KEYS, eqn.outputs[-1].dtype, reach)]
    # To top_k, a NaN with its sign set is lower than -inf.
    if not is_integral(x.dtype) and (eqn.name == "top_k" or fill != monoid.identity(x.dtype)):
        b.checks |= dict.fromkeys(results, Check(ranked(Answer.DOUBT, bool), Flag.BELOW_FILL))
    return results


def _mask(b: Builder, monoid: Monoid, x: Value) -> tuple[Any, Size]:
    """The worst fill, and where the scores equal it. Keys under any other fill are ranked like visible ones."""
    worst, sign = monoid.identity(x.dtype), 1 if monoid is Monoid.MAX else -1
    if x.facts.integer is not None:
        return worst, b.refine(eq(x.facts.integer, int(worst)))
    fills = [
        case for case in masks.cases_of(x.facts) if masks.known(1, sign * case.number, True, case.excluded).excluded
    ]
    exact = [case for case in fills if case.exact]
    if fills and not exact:
        raise b.refusal(
            "a masked key may still rank first, because the fill is only added to it.",
            Reason.FUTURE,
            f"Mask last, with jnp.where(mask, scores, {-sign * INF}).",
        )
    fill = min((case.number for case in exact), key=lambda number: sign * number, default=worst)
    return fill, b.refine(either(*(case.when for case in exact if case.number == fill)))


def _for_any_data(live: Size) -> Size:
    """A condition on positions alone that every live key meets."""
    flags = [of_atom(atom) for atom in cells(live)]
    if len(flags) > _MOST_DATA_MASKS or any(bounds(flag) != (0, 1) for flag in flags):
        return 1
    choices = itertools.product((0, 1), repeat=len(flags))
    return either(*(substitute(live, dict(zip(flags, choice, strict=True))) for choice in choices))
