"""Matrix products and reductions. Over time, a mask turns them into windows; without one they are summaries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from pulsejax._errors import Reason
from pulsejax._index.coords import Shape, at, coordinates, inside, time_axes
from pulsejax._index.expr import INF, Expr, Size, both, cells, either, eq, ge, lt, of_atom, substitute, var, within
from pulsejax._index.solve import greatest, possible
from pulsejax._plan import meaning
from pulsejax._plan.builder import Builder, rule
from pulsejax._plan.frame import UNBOUNDED
from pulsejax._plan.ops import Map
from pulsejax._plan.reduce import KEY, MONOIDS, Reduce
from pulsejax._plan.values import Case, Meaning, Need, Value
from pulsejax._rules import pooling, summary
from pulsejax._rules.axes import broadcast, off_time, reshape, transpose
from pulsejax._rules.movement import slice_axis
from pulsejax._trace.graph import Eqn
from pulsejax._trace.run import rebind

_PRIMITIVES: dict[str, Any] = {kind: getattr(lax, kind) for kind in MONOIDS}
_MOST_LAST_KEYS = 1024


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def _reducing(x: Value, axes: Sequence[int]) -> Need:
    """The need of a reduction of `x` over `axes`, of which at most one is time."""
    kept = iter(coordinates(_without(x.shape, axes)))
    free = coordinates(x.shape, "r")
    return Need(x, tuple(next(kept) if a not in axes else KEY if a in x.axes else free[a] for a in range(len(free))))


@rule(
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor",
    "Streams within a frame, and over the keys that a mask leaves. Over all of time it is a summary.",
)
def _reduce(b: Builder, eqn: Eqn, x: Value) -> Value:
    return reduce(b, eqn.name, x, eqn.params["axes"])


def reduce(b: Builder, kind: str, x: Value, axes: Sequence[int]) -> Value:
    fixed, timed = [a for a in axes if a not in x.axes], [a for a in axes if a in x.axes]
    if not axes:
        return x
    # A summary inside the terms is taken out before channels are summed; a mask is best seen before that too.
    now = timed[-1:] if timed and (x.late or len(x.axes) > 1 or not fixed) else fixed
    need, shape, apply = _reducing(x, now), _without(x.shape, now), functools.partial(_PRIMITIVES[kind], axes=now)
    if now is not fixed and (parts := _split_off_last_keys(b, kind, [need], shape)):
        y = b.pointwise(MONOIDS[kind].combine, *(reduce(b, kind, part, now) for (part,) in parts))
    elif now is fixed:
        known = Meaning(cases=meaning.zeros_kept(need))
        y = b.add(Map(lambda _, tile: apply(tile), [need], params=kind), shape, x.dtype, known)
    elif (y := _over_keys(b, kind, apply, [need], shape, x.dtype)) is None:  # type: ignore[assignment]
        y = (kind == "reduce_sum" and x.late and pooling.total(b, x)) or summary.accumulate(b, kind, apply, [x], shape)
    return reduce(b, kind, y, [a - sum(done < a for done in now) for a in axes if a not in now])


def _is_neutral(kind: str, dtype: Any, case: Case) -> bool:
    if kind in ("reduce_max", "reduce_min"):
        return case.excluded if kind == "reduce_max" else case.number == INF
    return case.number == MONOIDS[kind].identity(dtype)


def _key_count(needs: Sequence[Need]) -> Size:
    return needs[0].value.shape[needs[0].where.index(KEY)]


def _live_keys(b: Builder, kind: str, needs: Sequence[Need]) -> tuple[Size, list[Case]]:
    """Where a term can change the result, and the cases in which it cannot."""
    dead: list[Size] = []
    dropped: list[Case] = []
    for x, where, _ in needs:
        if meaning.is_integral(x.dtype) and x.meaning.form is not None:
            dead.append(at(eq(x.meaning.form, int(MONOIDS[kind].identity(x.dtype))), x.shape, where))
        else:
            cases = [case for case in meaning.cases_of(x.meaning) if _is_neutral(kind, x.dtype, case)]
            dead += [at(case.when, x.shape, where) for case in cases]
            dropped += cases
    return b.refine(1 - either(*dead)), dropped


def _split_off_last_keys(b: Builder, kind: str, needs: Sequence[Need], shape: Shape) -> list[list[Value]]:
    """The operands in two parts, if every query sees a few keys at the very end, as it does an appended sink."""
    size, (live, _) = _key_count(needs), _live_keys(b, kind, needs)
    early = both(*(lt(coordinates(shape)[axis], 2**16) for axis in time_axes(shape)))
    count = greatest(size - KEY, both(live, early, within(KEY, UNBOUNDED, size))) if time_axes(shape) else 0
    if not 0 < count <= _MOST_LAST_KEYS:
        return []
    cuts = (0, size - int(count)), (size - int(count), int(count))
    return [[slice_axis(b, x, where.index(KEY), *cut) for x, where, _ in needs] for cut in cuts]


def _over_keys(
    b: Builder,
    kind: str,
    apply: Callable[..., Any],
    needs: Sequence[Need],
    shape: Shape,
    dtype: Any,
    params: Any = None,
) -> Value | None:
    """A reduction over the keys that the operands' meanings leave; None for a summary."""
    size = _key_count(needs)
    live, dropped = _live_keys(b, kind, needs)
    if not time_axes(shape) and greatest(KEY, both(live, ge(size - 1, KEY))) >= UNBOUNDED:
        return None
    if kind == "reduce_sum" and not all(case.exact for case in dropped):
        # An empty row is 0 / 0 throughout. Its own position joins the window, so that the NaN shows as offline.
        for own in (x for x, n in zip(coordinates(shape), shape, strict=True) if n is size):
            seen = substitute(live, {KEY: own})
            missed = [1 - substitute(seen, {of_atom(a): truth for a in cells(seen)}) for truth in (0, 1)]
            if possible(b.domain.condition, inside(coordinates(shape), shape), *missed):
                live = either(live, eq(KEY, own))
    fills = [case.number for case in dropped if kind == "reduce_max" and case.number > -INF]
    return b.add(Reduce(kind, apply, needs, size, live, max(fills, default=None), params), shape, dtype)


@rule("argmax argmin", "Streams within a frame. Over all of time it is a summary.")
def _argmax(b: Builder, eqn: Eqn, x: Value) -> Value:
    (axis,), (out,) = eqn.params["axes"], eqn.outputs
    if isinstance(size := x.shape[axis], int):
        op = Map(lambda _, tile: rebind(eqn, [tile])[0], [_reducing(x, [axis])])
        return b.add(op, out.shape, out.dtype, lambda value: Meaning(meaning.own_cell(value, (0, size - 1))))
    if len(x.axes) > 1:
        raise b.refusal(f"{eqn.name} over keys.", Reason.NO_RULE, "Compare the scores with their maximum instead.")
    return summary.position_of_best(b, eqn, x)


@rule("reduce", "Streams within a frame. Along time it has no rule: use sum, max or lax.scan.")
def _general_reduce(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    if set(eqn.params["dimensions"]) & set(operands[0].axes):
        raise b.refusal("lax.reduce along time.", Reason.NO_RULE, "Use jnp.sum, jnp.max or lax.scan.")
    return off_time(b, eqn, operands, [], "")


@rule("dot_general", "Streams within a frame, makes and contracts attention scores, and over all of time is a summary.")
def _dot(b: Builder, eqn: Eqn, lhs: Value, rhs: Value) -> Value:
    (out,), (contracted, batch) = eqn.outputs, eqn.params["dimension_numbers"]
    sizes = [lhs.shape[axis] for axis in contracted[0]]
    summed = [KEY if isinstance(n, Expr) else var(f"r{k}", 0, max(n - 1, 0)) for k, n in enumerate(sizes)]
    xs = coordinates(out.shape)
    free = iter(xs[len(batch[0]) :])
    needs = []
    for x, ours, batched in zip((lhs, rhs), contracted, batch, strict=True):
        placed = dict(zip((*ours, *batched), (*summed, *xs), strict=False))
        needs.append(Need(x, tuple(placed[a] if a in placed else next(free) for a in range(len(x.shape)))))

    def apply(*tiles: Any) -> Any:
        return rebind(eqn, tiles)[0]

    if KEY not in summed:
        zeros = [case for need in needs for case in meaning.zeros_kept(need)]
        return b.add(Map(lambda _, *tiles: apply(*tiles), needs, params=eqn), out.shape, out.dtype, _zeros(zeros))
    if summed.count(KEY) == 1:
        if parts := _split_off_last_keys(b, "reduce_sum", needs, out.shape):
            return b.pointwise(jnp.add, *(_dot(b, eqn, *part) for part in parts))
        if (y := _over_keys(b, "reduce_sum", apply, needs, out.shape, out.dtype, eqn)) is not None:
            return y
        if not (lhs.late or rhs.late):
            return summary.accumulate(b, "reduce_sum", apply, [lhs, rhs], out.shape, out.dtype)
    return _product_then_sum(b, needs, out.shape, out.dtype, sizes, contracted)


def _zeros(cases: list[Case]) -> Meaning:
    """The union of regions that may overlap."""
    exact = either(*(case.when for case in cases if case.exact))
    assumed = both(either(*(case.when for case in cases if not case.exact)), 1 - exact)
    return Meaning(cases=(Case(exact, 0.0), Case(assumed, 0.0, False)))


def _product_then_sum(
    b: Builder, needs: list[Need], shape: Shape, dtype: Any, sizes: list[Size], contracted: Any
) -> Value:
    full, xs = (*shape, *sizes), coordinates(shape)
    spread = []
    for (x, where, _), ours in zip(needs, contracted, strict=True):
        axes = [axis for axis, n in enumerate(x.shape) if n != 1]
        targets = [len(shape) + list(ours).index(a) if a in ours else xs.index(where[a]) for a in axes]
        squeezed = reshape(b, x, tuple(x.shape[axis] for axis in axes))
        order = sorted(range(len(axes)), key=targets.__getitem__)
        spread.append(broadcast(b, transpose(b, squeezed, order), full, sorted(targets)))
    product = b.pointwise(lambda x, y: x.astype(dtype) * y.astype(dtype), *spread, dtype=dtype)
    product.op.params = "mul"  # type: ignore[attr-defined]
    product.meaning = meaning.tidy(_zeros([c for x in spread for c in meaning.cases_of(x.meaning) if c.number == 0]))
    return reduce(b, "reduce_sum", product, range(len(shape), len(full)))
