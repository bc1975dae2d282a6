"""Keep memory busy while a product works on weights that the caches cannot hold."""

import math

from pulsejax._lower.native.assembler import Function
from pulsejax._lower.native.loads import Load
from pulsejax._lower.native.schedule import Schedule
from pulsejax._lower.native.views import Shape

_LINE_BYTES = 64
_RUN_BYTES = 2**15  # two runs of this length are fetched side by side, which is faster than one after the other
_PANELS_UNAIDED = 3  # the processor fetches so many panels at once faster by itself
_MOST_PASSES = 16  # with more, reading the weights takes little of the time


def passes_to_aid(x: Load, shape: Shape, plan: Schedule) -> int:
    """How often a nest of `shape` passes over each panel of `x`, or 0 if prefetching would not help."""
    passes = math.prod(-(-n // plan.tile[axis]) for axis, n in enumerate(shape) if not x.view.varies(axis))
    is_aided = x.is_far and passes <= _MOST_PASSES and plan.tile[plan.lane_axis] < _PANELS_UNAIDED * x.panel
    return passes if is_aided else 0


class Lookahead:
    """Moves at an even pace from `start`, over all passes. It runs on into the next kernel's weights, which follow."""

    def __init__(self, fn: Function, start: str, passes: int) -> None:
        self._fn, self._start, self._passes = fn, start, passes
        self._fetched = fn.new("alloca i64")  # bytes, in each of the two runs
        fn.do(f"store i64 0, ptr {self._fetched}")

    def advance(self, size: int) -> None:
        """The nest is about to read `size` bytes."""
        fn, pace = self._fn, -(-size // (2 * self._passes))
        fetched = fn.new(f"load i64, ptr {self._fetched}")
        skipped = fn.new(f"and i64 {fetched}, {-_RUN_BYTES}")
        place = fn.new(f"getelementptr i8, ptr {self._start}, i64 {fn.new(f'add i64 {fetched}, {skipped}')}")
        is_write, locality, is_data = ("i32", "0"), ("i32", "2"), ("i32", "1")
        for line in range(0, pace, _LINE_BYTES):
            for run in 2 * _RUN_BYTES, 3 * _RUN_BYTES:
                pointer = fn.new(f"getelementptr i8, ptr {place}, i64 {run + line}")
                fn.do(fn.intrinsic("prefetch.p0", "void", [("ptr", pointer), is_write, locality, is_data]))
        fn.do(f"store i64 {fn.new(f'add i64 {fetched}, {pace}')}, ptr {self._fetched}")
