"""Constants, laid out in the order that each kernel reads them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pulsejax._lower.flat.expressions import BFLOAT16, FLOAT16, FLOAT32, Expr
from pulsejax._lower.native.loads import Load, Reduce, rewriter
from pulsejax._lower.native.schedule import LARGE_BYTES, LARGE_PANEL, Schedule, is_large, is_packable
from pulsejax._lower.native.steps import Nest, Store
from pulsejax._lower.native.stock import Stock, Weight
from pulsejax._lower.native.target import Target
from pulsejax._lower.native.views import Buffer, Lookup, View, dense

_LEFT_IN_PLACE = 2**18  # elements of a weight that is not held twice if it lies in order already


class Weights:
    """One plan's packed constants. Its programs share those that they can."""

    def __init__(self) -> None:
        self._packed: dict[object, tuple[Buffer, View]] = {}
        self._known = Stock()

    def packed(self, nest: Nest, plan: Schedule, target: Target) -> Nest:
        sweeps = dict(zip(nest.reductions, plan.sweeps, strict=True))
        rank, lane_axis = len(nest.shape), plan.lane_axis

        def in_term(x: Load | Reduce, is_across: bool) -> Expr:
            assert isinstance(x, Load)
            view = x.view
            if not is_packable(view):
                return x
            narrower = ((BFLOAT16, FLOAT16) if target.widens_float16 else (BFLOAT16,)) if is_large(view) else ()
            if not view.strides[lane_axis]:
                return Load(x.dtype, self._laid_out(view, range(len(view.shape))))
            if is_across or view.shape[lane_axis] == 1:
                return _widened(self._laid_out(view, range(len(view.shape)), narrower=narrower), x.dtype)
            tile, n = plan.tile[lane_axis], view.shape[lane_axis]
            panel = -(-tile // plan.lanes) * plan.lanes if n > plan.lanes else 1 << (n - 1).bit_length()
            if is_large(view) and n > plan.lanes and (tile == n or tile % (LARGE_PANEL * plan.lanes) == 0):
                panel = LARGE_PANEL * plan.lanes
            order = [*(a for a in range(rank) if a != lane_axis), lane_axis, *range(rank, len(view.shape))]
            return _widened(self._laid_out(view, order, lane_axis, panel, narrower), x.dtype, panel, is_large(view))

        def outside(x: Load | Reduce) -> Expr:
            if isinstance(x, Reduce):
                return Reduce(x.dtype, x.op, x.shape, rewriter(lambda y: in_term(y, sweeps[x].is_across))(x.term))
            if x.view.is_constant and is_packable(x.view):
                return Load(x.dtype, self._laid_out(x.view, sorted(range(rank), key=lambda axis: axis == lane_axis)))
            return x

        rewrite = rewriter(outside)
        packed = Nest([Store(view, rewrite(value)) for view, value in nest.stores], nest.origin)
        assert len(packed.reductions) == len(nest.reductions)
        return packed

    def _laid_out(
        self, view: View, order: Sequence[int], lane_axis: int = 0, panel: int = 0, narrower: Sequence[np.dtype] = ()
    ) -> View:
        """A dense copy, with lookups as its outermost axes. A panel's lanes come innermost."""
        axes = [axis for axis in order if view.strides[axis]]
        shape = [*(lookup.most + 1 for lookup in view.lookups), *(view.shape[axis] for axis in axes)]
        strides = [*(lookup.stride for lookup in view.lookups), *(view.strides[axis] for axis in axes)]
        source = View(view.buffer, tuple(shape), tuple(strides), view.offset)
        split = len(view.lookups) + axes.index(lane_axis) if panel else None
        if split is not None:
            shape = [*shape[:split], -(-shape[split] // panel), *shape[split + 1 :], panel]
        values = view.buffer.values
        is_dense = split is None and source.strides == dense(view.buffer, shape).strides
        if is_dense and isinstance(values, Weight) and not values.narrower and source.size >= _LEFT_IN_PLACE:
            return view
        start = (values, view.offset) if isinstance(values, Weight) else source.array().ctypes.data
        key = start, source.dtype, source.shape, source.strides, split, panel, tuple(narrower)
        if key not in self._packed:
            self._packed[key] = self._copy(source, shape, split, narrower), source  # keeps the address taken
        buffer, _ = self._packed[key]
        steps = [math.prod(shape[k + 1 :]) // (panel if k == split else 1) for k in range(len(strides))]
        lookups = tuple(Lookup(old.position, step, old.most) for old, step in zip(view.lookups, steps, strict=False))
        by_axis = dict(zip(axes, steps[len(lookups) :], strict=True))
        strides = [by_axis.get(axis, 0) for axis in range(len(view.shape))]
        return dense(buffer, view.shape)._replace(strides=tuple(strides), lookups=lookups)

    def _copy(self, source: View, shape: Sequence[int], split: int | None, narrower: Sequence[np.dtype]) -> Buffer:
        values = source.buffer.values
        exact = values.narrower if isinstance(values, Weight) else _exact_types(source.array(), narrower)
        dtype = next((dtype for dtype in narrower if dtype in exact), source.dtype)

        def make(stock: Stock) -> np.ndarray:
            array = stock.allocate(shape, dtype)
            _fill(array, source.array(stock), split)
            return array.reshape(-1)

        size = math.prod(shape)
        return Buffer(dtype, size, Weight((size,), dtype, make) if isinstance(values, Weight) else make(self._known))


def arguments(arrays: Sequence[Any]) -> list[Weight]:
    """Stand-ins for a model's arguments. Models share code if these have the same `narrower` types."""

    def stand_in(k: int, x: Any) -> Weight:
        is_large = x.dtype == FLOAT32 and x.nbytes >= LARGE_BYTES
        narrower = _exact_types(np.asarray(x), (BFLOAT16, FLOAT16)) if is_large else ()
        return Weight(x.shape, x.dtype, lambda stock: np.asarray(stock.arguments[k], order="C"), narrower)

    return [stand_in(k, x) for k, x in enumerate(arrays)]


def _widened(view: View, dtype: np.dtype, panel: int = 0, is_far: bool = False) -> Expr:
    return Load(view.dtype, view, panel, is_far).to(dtype)


def _exact_types(x: np.ndarray, narrower: Sequence[np.dtype]) -> tuple[np.dtype, ...]:
    """The first that holds it, if any does."""
    return next(((dtype,) for dtype in narrower if x.dtype == FLOAT32 and _holds(dtype, x)), ())


def _holds(dtype: np.dtype, source: np.ndarray) -> bool:
    """Most weights fail on their first few elements."""
    with np.errstate(all="ignore"):
        return all(np.array_equal(part.astype(dtype).astype(FLOAT32), part) for part in (source.flat[:64], source))


def _fill(array: np.ndarray, source: np.ndarray, split: int | None) -> None:
    if split is None:
        array[...] = source
        return
    panels, lanes, width = np.moveaxis(array, split, 0), np.moveaxis(source, split, -1), array.shape[-1]
    for k, panel in enumerate(panels):
        part = lanes[..., k * width : (k + 1) * width]
        panel[..., : part.shape[-1]] = part
