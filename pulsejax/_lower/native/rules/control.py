"""Calls, branches and loops."""

import itertools
import math
from collections.abc import Iterable, Sequence

from pulsejax._lower.flat import pointwise
from pulsejax._lower.flat.expressions import BOOL, FLOAT32, HALVES, INT32, Expr, apply, where
from pulsejax._lower.flat.graphs import MONOIDS, Unsupported, part_count, part_dtype, rule, shape_of
from pulsejax._lower.native.builder import Builder, neutral
from pulsejax._lower.native.passes import in_place
from pulsejax._lower.native.rules.windows import reduced, windows
from pulsejax._lower.native.steps import Switch, While
from pulsejax._lower.native.translate import GENERAL, REAL, Parts, translate
from pulsejax._lower.native.views import View, fresh
from pulsejax._trace.graph import Eqn, Var
from pulsejax._trace.run import scan_parts

_POINTWISE = {*pointwise.NAMES.split(), "convert_element_type", "custom_jvp_call"}


def flat(arrays: Iterable[Parts]) -> list[View]:
    return list(itertools.chain.from_iterable(arrays))


def _allocated(x: Var) -> Parts:
    return tuple(fresh(part_dtype(x.dtype), shape_of(x)) for _ in range(part_count(x.dtype)))


def _carried(b: Builder, starts: Sequence[Parts]) -> list[Parts]:
    return [tuple(b.copy(x, x.order()) for x in parts) for parts in starts]


def _close_round(b: Builder, carry: Sequence[Parts], results: Sequence[Parts]) -> None:
    b.assign(flat(carry), flat(results))
    b.steps[:] = in_place(b.steps, [x.buffer for x in flat(carry)], b.clones)


def _scanned(b: Builder, x: View, axis: int, is_reversed: bool) -> View:
    x = b.copy(x) if x.jumps(axis) else x
    return x.flipped(axis) if is_reversed else x


@rule(GENERAL, "custom_jvp_call custom_vjp_call")
def _call(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    return translate(b, eqn.params["call_jaxpr"], args)


@rule(GENERAL, "cond")
def _cond(b: Builder, eqn: Eqn, index: Parts, *args: Parts) -> list[Parts]:
    which, results, blocks = b.convert(index[0], INT32), [_allocated(x) for x in eqn.outputs], []
    for branch in eqn.params["branches"]:
        with b.block() as block:
            b.assign(flat(results), flat(translate(b, branch, args)))
        blocks.append(in_place(block, [], b.clones))
    b.steps.append(Switch(which, blocks))
    return results


@rule(GENERAL, "scan")
def _scan(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    consts, starts, xs = scan_parts(eqn, args)
    length, is_reversed, body = eqn.params["length"], eqn.params["reverse"], eqn.params["jaxpr"]
    if length == 1:
        results = translate(b, body, [*consts, *starts, *(tuple(x.at(0, 0) for x in parts) for parts in xs)])
        rows = [tuple(y.broadcast((1, *y.shape)) for y in parts) for parts in results[len(starts) :]]
        return [*results[: len(starts)], *rows]
    ys = [_allocated(y) for y in eqn.outputs[len(starts) :]]
    if length == 0:
        return [*starts, *ys]
    carry, xs = _carried(b, starts), [tuple(_scanned(b, x, 0, is_reversed) for x in parts) for parts in xs]
    with b.repeat(length) as counter:
        results = translate(b, body, [*consts, *carry, *(tuple(x.picked(0, counter) for x in parts) for parts in xs)])
        for y, row in zip(flat(ys), flat(results[len(carry) :]), strict=True):
            b.write(_scanned(b, y, 0, is_reversed).picked(0, counter), row)
        _close_round(b, carry, results[: len(carry)])
    return [*carry, *ys]


@rule(GENERAL, "while")
def _while(b: Builder, eqn: Eqn, *args: Parts) -> list[Parts]:
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    carry, goes_on = _carried(b, args[second:]), fresh(BOOL, ())
    flags = fresh(BOOL, shape_of(eqn.params["cond_jaxpr"].outputs[0]))
    with b.block() as test:
        b.write(flags, translate(b, eqn.params["cond_jaxpr"], [*args[:first], *carry])[0][0])
        b.write(goes_on, reduced(b, "or", flags, range(len(flags.shape))))

    def held(new: View, old: View) -> View:
        """Under vmap the test has an answer for each row, and rows that are done stay as they are."""
        return b.map(where, flags.broadcast(old.shape, range(len(flags.shape))), new, old) if flags.shape else new

    with b.block() as body:
        results = translate(b, eqn.params["body_jaxpr"], [*args[first:second], *carry])
        _close_round(b, carry, [tuple(map(held, new, old)) for new, old in zip(results, carry, strict=True)])
    b.steps.append(While(goes_on, [test, body]))
    return carry


@rule(REAL, "reduce reduce_window")
def _fold(b: Builder, eqn: Eqn, *args: View) -> list[View]:
    """The user's own function of scalars, applied to whole arrays once for each element of the window."""
    count, shape, body = len(eqn.outputs), shape_of(eqn.outputs[0]), eqn.params["jaxpr"]
    xs, starts = args[:count], args[count:]
    if any(inner.name not in _POINTWISE or inner.outputs[0].shape for inner in body.walk()):
        raise Unsupported(f"{eqn.name} with a function that is not pointwise", eqn)
    if eqn.name == "reduce":
        order = sorted(range(len(xs[0].shape)), key=lambda axis: axis in eqn.params["dimensions"])
        spread = [x.transposed(order) for x in xs]
    else:
        spread = [windows(b, eqn, x, start) for x, start in zip(xs, starts, strict=True)]
    depth = math.prod(spread[0].shape[len(shape) :])
    rows = [_scanned(b, b.reshape(x, (*shape, depth)), len(shape), is_reversed=False) for x in spread]
    totals = [b.copy(start.broadcast(shape)) for start in starts]
    if depth:
        with b.repeat(depth) as counter:
            results = translate(b, body, [(x,) for x in (*totals, *(x.picked(-1, counter) for x in rows))])
            b.assign(totals, [x.broadcast(shape) for x in flat(results)])
    return totals


def _logaddexp(x: Expr, y: Expr) -> Expr:
    gap = x - y
    return where(gap.ne(gap), x + y, apply("max", x, y) + apply("log1p", apply("exp", -abs(gap))))


@rule(REAL, "cumsum cumprod cummax cummin cumlogsumexp")
def _cumulative(b: Builder, eqn: Eqn, x: View) -> View:
    axis, is_reversed, op = eqn.params["axis"], eqn.params["reverse"], MONOIDS.get(eqn.name.removeprefix("cum"))
    result = fresh(x.dtype, x.shape, x.order())
    source, target = _scanned(b, x, axis, is_reversed), _scanned(b, result, axis, is_reversed)
    dtype = FLOAT32 if x.dtype in HALVES else x.dtype
    total = b.copy(neutral(op or "max", dtype).broadcast(x.at(axis, 0).shape), x.at(axis, 0).order())
    with b.repeat(x.shape[axis]) as counter:
        row = b.convert(source.picked(axis, counter), dtype)
        following = b.apply(op, total, row) if op else b.map(_logaddexp, total, row)
        b.write(target.picked(axis, counter), b.convert(following, x.dtype))
        b.write(total, following)
    return result
