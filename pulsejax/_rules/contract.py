"""Matrix products and reductions. Over time, a mask turns them into windows; without one they are summaries."""

from collections.abc import Sequence
from typing import Any

from pulsejax._define import extremes
from pulsejax._errors import Reason
from pulsejax._facts import integers, masks
from pulsejax._index.coords import Shape, at, coordinates, time_axes
from pulsejax._index.expr import INF, Expr, Size, both, cells, either, eq, ge, lt, of_atom, substitute, var, within
from pulsejax._index.solve import greatest, possible
from pulsejax._ir import ops
from pulsejax._ir.monoids import REDUCTIONS, Monoid, is_integral
from pulsejax._ir.nodes import Contract, Fold
from pulsejax._ir.ops import KEY, Map
from pulsejax._ir.steps import UNBOUNDED
from pulsejax._ir.values import Case, Facts, Need, Value
from pulsejax._plan import joined
from pulsejax._plan.builder import Builder, Table
from pulsejax._rules import moments, separable, summary
from pulsejax._rules.axes import broadcast, off_time, reshape, transpose
from pulsejax._rules.movement import slice_axis
from pulsejax._trace.graph import Eqn

rule = Table()

_MOST_LAST_KEYS = 1024
_PAIRWISE = {Monoid.SUM: "add", Monoid.PRODUCT: "mul"} | {
    monoid: monoid.name.lower() for monoid in (Monoid.MAX, Monoid.MIN, Monoid.OR, Monoid.XOR, Monoid.AND)
}


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def reducing(x: Value, axes: Sequence[int]) -> Need:
    """The need of a reduction of `x` over `axes`, of which at most one is time."""
    kept = iter(coordinates(_without(x.shape, axes)))
    free = coordinates(x.shape, "r")
    return Need(x, tuple(next(kept) if a not in axes else KEY if a in x.axes else free[a] for a in range(len(free))))


@rule(
    " ".join(REDUCTIONS),
    "Streams within a frame, and over the keys that a mask leaves. Over all of time it is a summary.",
    knows="axes",
)
def _reduce(b: Builder, eqn: Eqn, x: Value) -> Value:
    return reduce(b, REDUCTIONS[eqn.name], x, eqn.params["axes"])


def reduce(b: Builder, monoid: Monoid, x: Value, axes: Sequence[int]) -> Value:
    fixed, timed = [a for a in axes if a not in x.axes], [a for a in axes if a in x.axes]
    if not axes:
        return x
    # A summary inside the terms is taken out before channels are summed; a mask is best seen before that too.
    over_time = bool(timed) and (x.late or len(x.axes) > 1 or not fixed)
    if timed and not over_time and extremes.shares_ties(monoid, x.dtype):  # ties are counted over all the axes at once
        return summary.accumulate(b, Fold(monoid, tuple(axes)), [x], _without(x.shape, axes), x.dtype)
    now = timed[-1:] if over_time else fixed
    need, shape, node = reducing(x, now), _without(x.shape, now), Fold(monoid, tuple(now))
    if not over_time:
        y = b.add(Map((need,), node), shape, x.dtype, Facts(cases=masks.zeros_kept(need, coordinates(shape))))
    elif parts := _split_off_last_keys(b, monoid, [need], shape):
        y = b.pointwise(_PAIRWISE[monoid], *(reduce(b, monoid, part, now) for (part,) in parts))
    else:
        y = (
            _over_keys(b, monoid, node, [need], shape, x.dtype)
            or (moments.total(b, x) if monoid is Monoid.SUM and x.late else None)
            or summary.accumulate(b, node, [x], shape, x.dtype)
        )
        if monoid is Monoid.SUM and isinstance(each := x.facts.integer, int) and not y.axes:
            y.facts = integers.settled(each * x.shape[now[0]], y, b.scope)  # a length, taken from a mask of ones
    return reduce(b, monoid, y, [a - sum(done < a for done in now) for a in axes if a not in now])


def is_neutral(monoid: Monoid, dtype: Any, case: Case) -> bool:
    if monoid in (Monoid.MAX, Monoid.MIN):
        return case.excluded if monoid is Monoid.MAX else case.number == INF
    return case.number == monoid.identity(dtype)


def _key_count(needs: Sequence[Need]) -> Size:
    return needs[0].value.shape[needs[0].where.index(KEY)]


def live_keys(b: Builder, monoid: Monoid, needs: Sequence[Need]) -> tuple[Size, list[Case]]:
    """Where a term can change the result, and the cases in which it cannot."""
    dead: list[Size] = []
    dropped: list[Case] = []
    for x, where, _ in needs:
        if x.facts.integer is not None:
            dead.append(at(eq(x.facts.integer, int(monoid.identity(x.dtype))), x.shape, where))
        else:
            cases = [case for case in masks.cases_of(x.facts) if is_neutral(monoid, x.dtype, case)]
            dead += [at(case.when, x.shape, where) for case in cases]
            dropped += cases
    return b.refine(1 - either(*dead)), dropped


def _split_off_last_keys(b: Builder, monoid: Monoid, needs: Sequence[Need], shape: Shape) -> list[list[Value]]:
    """The operands in two parts, if every query sees a few keys at the very end, as it does an appended sink."""
    size, (live, _) = _key_count(needs), live_keys(b, monoid, needs)
    early = both(*(lt(coordinates(shape)[axis], 2**16) for axis in time_axes(shape)))
    count = greatest(size - KEY, both(live, early, within(KEY, UNBOUNDED, size))) if time_axes(shape) else 0
    if not 0 < count <= _MOST_LAST_KEYS:
        return []
    cuts = (0, size - int(count)), (size - int(count), int(count))
    return [[slice_axis(b, x, where.index(KEY), *cut) for x, where, _ in needs] for cut in cuts]


def _over_keys(
    b: Builder, monoid: Monoid, node: Fold | Contract, needs: Sequence[Need], shape: Shape, dtype: Any
) -> Value | None:
    """A reduction over the keys that the operands' facts leave; None for a summary."""
    size = _key_count(needs)
    live, dropped = live_keys(b, monoid, needs)
    if not time_axes(shape) and greatest(KEY, both(live, ge(size - 1, KEY))) >= UNBOUNDED:
        return None
    whole = ops.reduction(monoid, node, needs, size, live, None)
    if (y := separable.if_factoring(b, whole, shape, dtype, dropped)) is not None:
        return y
    if monoid is Monoid.SUM and not all(case.exact for case in dropped):
        # An empty row is 0 / 0 throughout. Its own position joins the window, so that the NaN shows as offline.
        for own in (x for x, n in zip(coordinates(shape), shape, strict=True) if n is size):
            seen = substitute(live, {KEY: own})
            missed = [1 - substitute(seen, {of_atom(a): truth for a in cells(seen)}) for truth in (0, 1)]
            if possible(b.given(shape), *missed):
                live = either(live, eq(KEY, own))
    is_float_maximum = monoid is Monoid.MAX and not is_integral(dtype)
    fills = [case.number for case in dropped if is_float_maximum and case.number > -INF]
    op = ops.reduction(monoid, node, needs, size, live, max(fills, default=None))
    return joined.with_keys_in_turn(b, b.add(op, shape, dtype))


@rule("reduce", "Streams within a frame. Along time it has no rule: use sum, max or lax.scan.")
def _general_reduce(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    if set(eqn.params["dimensions"]) & set(operands[0].axes):
        raise b.refusal("lax.reduce along time.", Reason.NO_RULE, "Use jnp.sum, jnp.max or lax.scan.")
    return off_time(b, eqn, operands, [], "")


@rule(
    "dot_general",
    "Streams within a frame, makes and contracts attention scores, and over all of time is a summary.",
    knows="dimension_numbers precision preferred_element_type",
)
def _dot(b: Builder, eqn: Eqn, lhs: Value, rhs: Value) -> Value:
    (out,), (contracted, batch) = eqn.outputs, eqn.params["dimension_numbers"]
    node = Contract(contracted, batch, eqn.params["precision"], eqn.params["preferred_element_type"])
    sizes = [lhs.shape[axis] for axis in contracted[0]]
    summed = [KEY if isinstance(n, Expr) else var(f"r{k}", 0, max(n - 1, 0)) for k, n in enumerate(sizes)]
    xs = coordinates(out.shape)
    free = iter(xs[len(batch[0]) :])
    needs = []
    for x, ours, batched in zip((lhs, rhs), contracted, batch, strict=True):
        placed = dict(zip((*ours, *batched), (*summed, *xs), strict=False))
        needs.append(Need(x, tuple(placed[a] if a in placed else next(free) for a in range(len(x.shape)))))
    if KEY not in summed:
        zeros = [case for need in needs for case in masks.zeros_kept(need, xs)]
        return b.add(Map(tuple(needs), node), out.shape, out.dtype, masks.union_of_zeros(zeros))
    if summed.count(KEY) == 1:
        if parts := _split_off_last_keys(b, Monoid.SUM, needs, out.shape):
            return b.pointwise("or" if out.dtype == bool else "add", *(_dot(b, eqn, *part) for part in parts))
        if (y := _over_keys(b, Monoid.SUM, node, needs, out.shape, out.dtype)) is not None:
            return y
        if not (lhs.late or rhs.late):
            return summary.accumulate(b, node, [lhs, rhs], out.shape, out.dtype)
    return _product_then_sum(b, needs, out.shape, out.dtype, sizes, contracted)


def _product_then_sum(
    b: Builder, needs: list[Need], shape: Shape, dtype: Any, sizes: list[Size], contracted: Sequence[Sequence[int]]
) -> Value:
    full, xs = (*shape, *sizes), coordinates(shape)
    spread = []
    for (x, where, _), ours in zip(needs, contracted, strict=True):
        axes = [axis for axis, n in enumerate(x.shape) if n != 1]
        targets = [len(shape) + list(ours).index(a) if a in ours else xs.index(where[a]) for a in axes]
        squeezed = reshape(b, x, tuple(x.shape[axis] for axis in axes))
        order = sorted(range(len(axes)), key=targets.__getitem__)
        spread.append(broadcast(b, transpose(b, squeezed, order), full, sorted(targets)))
    product = b.pointwise("and" if dtype == bool else "mul", *(b.cast(x, dtype) for x in spread))
    if not is_integral(dtype):
        zeros = masks.union_of_zeros([case for x in spread for case in masks.cases_of(x.facts) if case.number == 0])
        product.facts = Facts(cases=masks.merged(zeros.cases))
    return reduce(b, Monoid.OR if dtype == bool else Monoid.SUM, product, range(len(shape), len(full)))
