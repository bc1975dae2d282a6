"""Slices, padding and concatenation. Off time they stay as they are; along time they become index maps."""

import itertools
from collections.abc import Sequence
from typing import Any

from pulsejax._index.coords import Shape, coordinates
from pulsejax._index.expr import Expr, Size, both, eq, within
from pulsejax._ir.nodes import made
from pulsejax._ir.ops import Map
from pulsejax._ir.values import Need, Value
from pulsejax._plan import joined
from pulsejax._plan.builder import Builder, Table
from pulsejax._plan.maker import Maker, is_positive_zero
from pulsejax._rules.axes import rearranged, reshape
from pulsejax._trace.graph import Eqn

rule = Table()


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _fixed(*sizes: Size) -> bool:
    return not any(isinstance(n, Expr) for n in sizes)


def slice_axis(b: Maker, x: Value, axis: int, start: Size, size: Size, stride: int = 1) -> Value:
    shape = replaced(x.shape, axis, size)
    where = replaced(coordinates(shape), axis, start + stride * coordinates(shape)[axis])
    if (shape, where) == (x.shape, x.coords):
        return x
    if not (isinstance(start, int) and isinstance(size, int) and _fixed(x.shape[axis])):
        return joined.read(b, x, shape, where)
    stop = start + max((size - 1) * stride + 1, 0)
    return rearranged(b, made("slice", axis=axis, start=start, stop=stop, stride=stride), x, shape, where)


@rule(
    "slice",
    "Streams. A piece of the start is captured once; a piece of the end is known at the end.",
    moves=True,
    knows="limit_indices start_indices strides",
)
def _slice(b: Builder, eqn: Eqn, x: Value) -> Value:
    shape = eqn.outputs[0].shape
    for axis in sorted(range(len(shape)), key=lambda axis: axis in x.axes):  # narrow a frame before it is kept
        x = slice_axis(b, x, axis, eqn.params["start_indices"][axis], shape[axis], eqn.params["strides"][axis])
    return x


@rule("split", "Streams, as slices.", moves=True, knows="axis sizes")
def _split(b: Builder, eqn: Eqn, x: Value) -> list[Value]:
    axis, sizes = eqn.params["axis"], eqn.params["sizes"]
    starts = itertools.accumulate(sizes, initial=0)
    return [slice_axis(b, x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def item(b: Builder, x: Value, axis: int, index: int) -> Value:
    return reshape(b, slice_axis(b, x, axis, index, 1), x.shape[:axis] + x.shape[axis + 1 :])


@rule("unstack", "Streams, as slices.", moves=True, knows="axis")
def _unstack(b: Builder, eqn: Eqn, x: Value) -> list[Value]:
    return [item(b, x, eqn.params["axis"], k) for k in range(len(eqn.outputs))]


def pad_axis(b: Builder, x: Value, fill: Value, axis: int, before: Size, size: Size, gap: int = 0) -> Value:
    """`x` from position `before` on, with `gap` between its elements, in an axis of `size` that `fill` fills."""
    shape = replaced(x.shape, axis, size)
    offset = coordinates(shape)[axis] - before
    where = replaced(coordinates(shape), axis, offset // (gap + 1))
    real = both(within(where[axis], 0, x.shape[axis]), eq(offset % (gap + 1), 0))
    if (shape, where) == (x.shape, x.coords):
        return x
    if _fixed(before, size, x.shape[axis]):
        after = size - before - max(x.shape[axis] * (gap + 1) - gap, 0)  # type: ignore[type-var]
        config = replaced([(0, 0, 0)] * len(shape), axis, (before, after, gap))
        needs = Need(x, where, real), Need(fill, (), 1 - real)
        return b.add(Map(needs, made("pad", padding_config=config), copies=True), shape, x.dtype)
    if is_positive_zero(fill) and not gap and axis in x.axes:
        return b.view(x, shape, where, zeroed=True)
    return b.choose(shape, [(real, b.view(x, shape, where)), (1 - real, fill)])


@rule("pad", "Streams, at both ends and between frames.", moves=True, knows="padding_config")
def _pad(b: Builder, eqn: Eqn, x: Value, fill: Value) -> Value:
    for axis in sorted(range(len(x.shape)), key=lambda axis: axis in x.axes):
        before, _, gap = eqn.params["padding_config"][axis]
        x = pad_axis(b, x, fill, axis, before, eqn.outputs[0].shape[axis], gap)
    return x


def concatenate(b: Builder, pieces: Sequence[Value], axis: int, size: Size) -> Value:
    pieces = [x for x in pieces if x.shape[axis] != 0]
    shape = replaced(pieces[0].shape, axis, size)
    xs = coordinates(shape)
    starts = list(itertools.accumulate((x.shape[axis] for x in pieces), initial=0))
    needs = [
        Need(x, replaced(xs, axis, xs[axis] - start), within(xs[axis], start, stop))
        for x, start, stop in zip(pieces, starts, starts[1:], strict=False)
    ]
    if len(pieces) == 1:
        return pieces[0]
    if _fixed(*starts):
        return b.add(Map(tuple(needs), made("concatenate", dimension=axis), copies=True), shape, pieces[0].dtype)
    joined.join(b, [x.shape[axis] for x in pieces], size)
    real = [need for need in needs if not is_positive_zero(need.value)]
    if len(real) == 1 and axis in real[0].value.axes:
        return b.view(real[0].value, shape, real[0].where, zeroed=True)
    return b.choose(shape, [(when, b.view(x, shape, where)) for x, where, when in needs])


@rule(
    "concatenate",
    "Streams. Along time, a second stream must be cut apart again, with only per-frame work and attention between.",
    moves=True,
    knows="dimension",
)
def _concatenate(b: Builder, eqn: Eqn, *pieces: Value) -> Value:
    axis = eqn.params["dimension"]
    return concatenate(b, pieces, axis, eqn.outputs[0].shape[axis])


def stack(b: Builder, items: Sequence[Value], axis: int) -> Value:
    shape = (*items[0].shape[:axis], 1, *items[0].shape[axis:])
    return concatenate(b, [reshape(b, x, shape) for x in items], axis, len(items))


@rule("stack", "Streams.", moves=True, knows="axis")
def _stack(b: Builder, eqn: Eqn, *items: Value) -> Value:
    return stack(b, items, eqn.params["axis"])


@rule(
    "rev",
    "Streams off time and on edges. Reversing time needs the whole future, unless it is undone.",
    moves=True,
    knows="dimensions",
)
def _rev(b: Builder, eqn: Eqn, x: Value) -> Value:
    for axis in eqn.params["dimensions"]:
        where = replaced(x.coords, axis, x.shape[axis] - 1 - x.coords[axis])
        if axis in x.axes:
            x = b.view(x, x.shape, where)
        else:
            x = rearranged(b, made("rev", dimensions=(axis,)), x, x.shape, where)
    return x


@rule("tile", "Streams off time, and repeats a constant along time.", moves=True, knows="reps")
def _tile(b: Builder, eqn: Eqn, x: Value) -> Value:
    for axis, (count, size) in enumerate(zip(eqn.params["reps"], eqn.outputs[0].shape, strict=True)):
        shape: Shape = replaced(x.shape, axis, size)
        if count == 1:
            continue
        if not isinstance(n := x.shape[axis], int):
            x = concatenate(b, [x] * count, axis, size)
            continue
        where = replaced(coordinates(shape), axis, coordinates(shape)[axis] % n)
        if isinstance(size, int):
            reps = replaced([1] * len(shape), axis, count)
            x = rearranged(b, made("tile", reps=reps), x, shape, where)
        else:
            x = b.view(x, shape, where)
    return x
