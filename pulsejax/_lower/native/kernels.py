"""One nest as loops over register tiles. Products, convolutions, reductions and pointwise work all come through here.

A last vector that is not full has fewer lanes, so nothing is read or written past an array's end.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pulsejax._lower.flat.expressions import BOOL, Expr, apply, identity
from pulsejax._lower.native.assembler import Function, Operand, Value, type_of
from pulsejax._lower.native.loads import Load, Reduce, loads
from pulsejax._lower.native.prefetch import Lookahead, passes_to_aid
from pulsejax._lower.native.schedule import NEAR, Schedule, Sweep, interleaved, loop_order
from pulsejax._lower.native.steps import Nest
from pulsejax._lower.native.views import Buffer, Shape, View

_BYTE = np.dtype("uint8")


class Point(NamedTuple):
    """A vector's place: on each axis a loop's counter, if any, plus an offset."""

    counters: tuple[str | None, ...]
    offsets: Shape
    lane_axis: int
    width: int

    def along(self, counter: str | None, offset: int) -> "Point":
        return Point((*self.counters, counter), (*self.offsets, offset), self.lane_axis, self.width)

    def lanes(self) -> list["Point"]:
        axis, offsets = self.lane_axis, self.offsets
        places = [(*offsets[:axis], offsets[axis] + k, *offsets[axis + 1 :]) for k in range(self.width)]
        return [Point(self.counters, place, axis, 1) for place in places]


ORIGIN = Point((), (), 0, 1)


class Memory:
    """Loads and stores. `pointers` gives each buffer's register, and the element that it points at."""

    def __init__(self, fn: Function, pointers: Mapping[Buffer, tuple[str, int]]) -> None:
        self.fn, self._pointers = fn, pointers

    def _advanced(self, pointer: str, count: str | int, stride_bytes: int) -> str:
        return self.fn.pure(f"getelementptr [{stride_bytes} x i8], ptr {pointer}, i64 {count}")

    def base(self, view: View, point: Point) -> str:
        """The part of an address that lookups decide. One that moves along an axis not yet entered ends it."""
        fn, (pointer, _) = self.fn, self._pointers[view.buffer]
        for position, stride, _ in view.lookups:
            if any(position.varies(axis) for axis in range(len(point.offsets), len(view.shape))):
                break
            index = fn.pure(f"sext i32 {self.read(position, point._replace(width=1)).name} to i64")
            pointer = self._advanced(pointer, fn.pure(f"mul nsw i64 {index}, {stride}"), view.dtype.itemsize)
        return pointer

    def address(self, view: View, point: Point, panel: int = 0, extra: int = 0) -> str:
        pointer, size = self.base(view, point), view.dtype.itemsize
        offset = view.offset - self._pointers[view.buffer][1] + extra
        for axis, (counter, start, stride) in enumerate(zip(point.counters, point.offsets, view.strides, strict=False)):
            if stride:
                within = start % panel if panel and axis == point.lane_axis else 0
                offset += (start - within) * stride + within
                if counter:
                    count = counter if stride > 0 else self.fn.pure(f"sub nsw i64 0, {counter}")
                    pointer = self._advanced(pointer, count, abs(stride) * size)
        return self._advanced(pointer, offset, size) if offset else pointer

    def _contiguous(self, pointer: str, dtype: np.dtype, width: int) -> Value:
        stored = _BYTE if dtype == BOOL else dtype
        x = Value(stored, self.fn.pure(f"load {type_of(stored, width)}, ptr {pointer}, align {dtype.itemsize}"), width)
        return self.fn.spread(self.fn.evaluate(x.to(dtype), {}), width)

    def read(self, view: View, point: Point) -> Value:
        if point.width == 1 or not view.varies(point.lane_axis):
            return self._contiguous(self.address(view, point), view.dtype, 1)
        width, stride = point.width, view.strides[point.lane_axis]
        if view.jumps(point.lane_axis) or not -1 <= stride <= NEAR:
            return self.fn.vector([self.read(view, lane) for lane in point.lanes()])
        if stride == 1:
            return self._contiguous(self.address(view, point), view.dtype, width)
        if stride == -1:
            x = self._contiguous(self.address(view, point, extra=1 - width), view.dtype, width)
            return self.fn.shuffle(x, x, range(width - 1, -1, -1))
        # Two loads that overlap, so that the second ends on the last element that is wanted.
        half = max(width, 1 << ((width * stride - 1).bit_length() - 1))
        second = (width - 1) * stride + 1 - half
        if second < 0:
            return self.fn.vector([self.read(view, lane) for lane in point.lanes()])
        x, y = (self._contiguous(self.address(view, point, extra=start), view.dtype, half) for start in (0, second))
        return self.fn.shuffle(x, y, [k if k < half else k - second + half for k in range(0, width * stride, stride)])

    def load(self, x: Load, point: Point) -> Value:
        if not x.panel:
            return self.read(x.view, point)
        whole = 1 << (point.width - 1).bit_length()  # panels are padded
        result = self._contiguous(self.address(x.view, point, x.panel), x.dtype, whole)
        return result if whole == point.width else self.fn.shuffle(result, result, range(point.width))

    def write(self, view: View, point: Point, values: Sequence[Operand]) -> None:
        """Each of `values` goes one element after the one before."""
        fn, width, count = self.fn, point.width, len(values)
        parts = [fn.spread(fn.evaluate(x.to(_BYTE), {}) if x.dtype == BOOL else x, width) for x in values]
        if width > 1 and view.strides[point.lane_axis] != count:
            for k, lane in enumerate(point.lanes()):
                self.write(view, lane, [fn.lane(part, k) for part in parts])
        elif width == 1 or count == 1:
            for k, part in enumerate(parts):
                self._store(part, self.address(view, point, extra=k))
        else:
            while len(parts) > 1:
                pairs = [(parts[k], parts[min(k + 1, len(parts) - 1)]) for k in range(0, len(parts), 2)]
                parts = [fn.shuffle(x, y, range(2 * x.width)) for x, y in pairs]
            picks = [k % count * width + k // count for k in range(count * width)]
            self._store(fn.shuffle(parts[0], parts[0], picks), self.address(view, point))

    def _store(self, x: Value, pointer: str) -> None:
        self.fn.do(f"store {self.fn.typed(x, x.width)}, ptr {pointer}, align {x.dtype.itemsize}")


class Kernel:
    def __init__(self, memory: Memory, nest: Nest, plan: Schedule) -> None:
        self._memory, self._fn, self._nest, self._plan = memory, memory.fn, nest, plan
        self._order, self._groups = loop_order(nest, plan), interleaved(nest)
        self._has_panels = any(x.panel for x in loads(r.term for r in nest.reductions))
        self._lookaheads: dict[Load, Lookahead] = {}

    def emit(self) -> None:
        nest, plan, rank = self._nest, self._plan, len(self._nest.shape)
        with self._fn.scope():
            for view in nest.views:  # cursors are read once, ahead of the loops
                self._memory.base(view, ORIGIN)
            for x in loads(r.term for r in nest.reductions):
                if passes := passes_to_aid(x, nest.shape, plan):
                    next_tile = max(plan.tile[plan.lane_axis], x.panel) * x.view.strides[plan.lane_axis]
                    start = self._memory.address(x.view, ORIGIN, extra=next_tile)
                    self._lookaheads[x] = Lookahead(self._fn, start, passes)
            self._loops(self._order, [None] * rank, [0] * rank, list(plan.tile))

    def _loops(self, axes: Sequence[int], counters: list[str | None], starts: list[int], sizes: list[int]) -> None:
        if not axes:
            return self._tile(tuple(counters), starts, sizes)
        fn, nest, axis = self._fn, self._nest, axes[0]
        n, size = nest.shape[axis], self._plan.tile[axis]

        def inner(counter: str | None, start: int, extent: int) -> list[Value]:
            counters[axis], starts[axis], sizes[axis] = counter, start, extent
            self._loops(axes[1:], counters, starts, sizes)
            return []

        def backed_up(counter: str, _: list[Value]) -> list[Value]:
            return inner(fn.pure(fn.intrinsic("umin.i64", "i64", [("i64", counter), ("i64", str(n - size))])), 0, size)

        # Rather than have code of its own, a last tile backs up over its neighbour, if that does no harm.
        is_repeatable = nest.writes.isdisjoint(nest.reads) and not (self._has_panels and axis == self._plan.lane_axis)
        if n % size and is_repeatable:
            fn.loop(n, size, backed_up)
            return None
        if n >= 2 * size:
            fn.loop(n - n % size, size, lambda counter, _: inner(counter, 0, size))
        else:
            inner(None, 0, size)
        if n % size:
            inner(None, n - n % size, n % size)
        return None

    def _tile(self, counters: tuple[str | None, ...], starts: Sequence[int], sizes: Sequence[int]) -> None:
        lanes, lane_axis = self._plan.lanes, self._plan.lane_axis
        ranges = [range(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        end, ranges[lane_axis] = ranges[lane_axis].stop, ranges[lane_axis][::lanes]
        points = [Point(counters, at, lane_axis, min(lanes, end - at[lane_axis])) for at in itertools.product(*ranges)]
        # The shorter side of the tile goes innermost: its operands are the ones that stay in registers.
        if len(ranges[lane_axis]) ** 2 > len(points):
            points.sort(key=lambda point: point.offsets[lane_axis])
        else:
            points.sort(key=lambda point: point.offsets[:lane_axis] + point.offsets[lane_axis + 1 :])
        known: list[dict[Expr, Operand]] = [{} for _ in points]
        for reduction, sweep in zip(self._nest.reductions, self._plan.sweeps, strict=True):
            for values, total in zip(known, self._reduced(reduction, sweep, points), strict=True):
                values[reduction] = total
        for point, values in zip(points, known, strict=True):
            results = [[self._value(store.value, point, values) for store in group] for group in self._groups]
            for group, computed in zip(self._groups, results, strict=True):
                self._memory.write(group[0].view, point, computed)

    def _value(self, x: Expr, point: Point, known: dict[Expr, Operand]) -> Operand:
        def leaf(x: Expr) -> Value:
            assert isinstance(x, Load)
            return self._memory.load(x, point)

        return self._fn.evaluate(x, known, leaf)

    def _combined(self, op: str, first: Value, *others: Value) -> Value:
        for x in others:
            first = self._fn.spread(self._fn.evaluate(apply(op, first, x), {}), first.width)
        return first

    def _reduced(self, x: Reduce, sweep: Sweep, points: list[Point]) -> list[Value]:
        fn, lanes = self._fn, self._plan.lanes
        if sweep.is_across:
            (whole,) = points
            last_axis = len(whole.offsets) + len(x.shape) - 1
            points = [lane._replace(lane_axis=last_axis, width=lanes) for lane in whole.lanes()]
        for term_load, point in itertools.product(loads([x.term]), points):
            self._memory.base(term_load.view, point)
        starts = [fn.spread(identity(x.op, x.dtype), point.width) for point in points] * sweep.partials
        sums = self._swept(x, sweep, 0, points, starts)
        totals = [self._combined(x.op, *sums[k :: len(points)]) for k in range(len(points))]
        return [self._transposed_sum(x.op, totals)] if sweep.is_across else totals

    def _swept(self, x: Reduce, sweep: Sweep, axis: int, points: list[Point], sums: list[Value]) -> list[Value]:
        fn, n = self._fn, x.shape[axis]
        if axis < len(x.shape) - 1:

            def inner(counter: str, sums: list[Value]) -> list[Value]:
                return self._swept(x, sweep, axis + 1, [point.along(counter, 0) for point in points], sums)

            return fn.loop(n, 1, inner, sums)
        unit = self._plan.lanes if sweep.is_across else 1

        def added(start: int, stop: int, counter: str | None, sums: list[Value]) -> list[Value]:
            sums = list(sums)
            for weight in filter(self._lookaheads.__contains__, loads([x.term])):
                lanes = max(self._plan.tile[self._plan.lane_axis], weight.panel)
                self._lookaheads[weight].advance((stop - start) * lanes * weight.dtype.itemsize)
            for turn, offset in enumerate(range(start, stop, unit)):
                for k, point in enumerate(points, turn % sweep.partials * len(points)):
                    width = min(unit, stop - offset) if sweep.is_across else point.width
                    term = fn.spread(self._value(x.term, point.along(counter, offset)._replace(width=width), {}), width)
                    if width < point.width:
                        term = fn.shuffle(term, identity(x.op, x.dtype), [min(i, width) for i in range(point.width)])
                    sums[k] = self._combined(x.op, sums[k], term)
            return sums

        stride = unit * sweep.unroll
        looped = n - n % stride if n >= 2 * stride else 0
        if looped:
            sums = fn.loop(looped, stride, functools.partial(added, 0, stride), sums)
        return added(looped, n, None, sums)

    def _transposed_sum(self, op: str, vectors: list[Value]) -> Value:
        """Lane k of the result is the total of vector k. Each round halves the vectors, and the lanes left to add."""
        fn, count, width = self._fn, len(vectors), vectors[0].width
        for bit in (1 << k for k in range(width.bit_length() - 1)):
            own = [lane + (width if lane & bit else 0) for lane in range(width)]
            partners = [pick ^ bit for pick in own]
            pairs = [(vectors[k], vectors[min(k + 1, len(vectors) - 1)]) for k in range(0, len(vectors), 2)]
            vectors = [self._combined(op, fn.shuffle(*pair, own), fn.shuffle(*pair, partners)) for pair in pairs]
        return fn.shuffle(vectors[0], vectors[0], range(count))
