"""Arrays in, arrays out: each call appends the nests that compute its result, and picks that result's layout."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pulsejax._lower.flat.expressions import FLOAT32, HALVES, INT32, Expr, apply, identity
from pulsejax._lower.native.loads import Reduce, load, with_views
from pulsejax._lower.native.schedule import NEAR, schedule
from pulsejax._lower.native.steps import Nest, Repeat, Step, Store, merged_shape
from pulsejax._lower.native.target import Target
from pulsejax._lower.native.views import Buffer, Shape, View, constant, copied, dense, fresh
from pulsejax._trace.graph import Eqn

_TRANSPOSING = 3  # issue slots for each element


def _order_like(views: Sequence[View]) -> list[int]:
    computed = [view for view in views if not view.is_constant]
    return max(computed, key=lambda view: view.footprint).order() if computed else list(range(len(views[0].shape)))


def _common(views: Sequence[View]) -> list[View]:
    shape = np.broadcast_shapes(*{view.shape for view in views})
    return [view.broadcast(shape) for view in views]


def neutral(op: str, dtype: np.dtype) -> View:
    return constant(np.array(identity(op, dtype).value).astype(dtype))


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.steps: list[Step] = []
        self.origin: Eqn | None = None
        self.clones: set[Buffer] = set()
        self._joins: list[tuple[int, list[View], View]] = []

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Step]]:
        """Collect the steps that follow in a list of their own."""
        outer = self.steps, self._joins
        self.steps, self._joins = [], []
        yield self.steps
        self.steps, self._joins = outer

    def store(self, view: View, value: Expr) -> None:
        if view.size:
            self.steps.append(Nest([Store(view, value)], self.origin))

    def write(self, view: View, source: View) -> None:
        self.store(view, load(source.broadcast(view.shape)))

    def _write_all(self, pairs: Sequence[tuple[View, View]]) -> None:
        """A few arrays that interleave are written by one nest, in whole vectors."""
        for _, run in itertools.groupby(pairs, lambda pair: pair[0]._replace(offset=0)):
            stores = [Store(view, load(source)) for view, source in run if view.size]
            if stores and 1 < len(stores) <= NEAR and len(stores) in stores[0].view.strides:
                self.steps.append(Nest(stores, self.origin))
            else:
                self.steps.extend(Nest([store], self.origin) for store in stores)

    def map(self, fn: Callable[..., Expr], *views: View) -> View:
        return self.map_all(lambda *args: [fn(*args)], *views)[0]

    def map_all(self, fn: Callable[..., Sequence[Expr]], *views: View) -> tuple[View, ...]:
        """`fn` of each element. Where every operand only repeats, so do the results."""
        operands = _common(views)
        shape = operands[0].shape
        axes = [(n if any(x.varies(axis) for x in operands) else min(n, 1), axis, 1) for axis, n in enumerate(shape)]
        if any(n != size for (n, _, _), size in zip(axes, shape, strict=True)):
            operands = [x.walked(axes) for x in operands]
        values, order = fn(*map(load, operands)), _order_like(operands)
        stores = [Store(fresh(value.dtype, operands[0].shape, order), value) for value in values]
        if 0 not in shape:
            self.steps.append(Nest(stores, self.origin))
        return tuple(store.view.broadcast(shape) for store in stores)

    def apply(self, op: str, *views: View) -> View:
        return self.map(lambda *args: apply(op, *args), *views)

    def convert(self, x: View, dtype: np.dtype) -> View:
        if x.dtype == dtype:
            return x
        if x.is_constant and x.dtype in HALVES and dtype == FLOAT32:
            return x._replace(
                buffer=copied(dense(x.buffer, (x.buffer.size,)), dtype).buffer
            )  # packing narrows it again
        return self.map(lambda value: value.to(dtype), x)

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        result = fresh(x.dtype, x.shape, order)
        self.write(result, x)
        return result

    def clone(self, x: View) -> View:
        """A copy to update. It is never made if `x` turns out to be a buffer that is not needed again."""
        result = self.copy(x, x.order())
        self.clones.add(result.buffer)
        return result

    def reshape(self, x: View, shape: Sequence[int]) -> View:
        if not x.size:
            return constant(np.zeros(shape, x.dtype))
        result = x.reshaped(tuple(shape)) or (copied(x, x.dtype) if x.is_constant else self.copy(x)).reshaped(shape)
        assert result is not None
        return result

    def assembly(self, dtype: np.dtype, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """An array to fill piece by piece, each element once."""
        result = fresh(dtype, shape, order)
        result.buffer.is_assembled = True
        return result

    def concatenate(self, parts: Sequence[View], axis: int) -> View:
        parts = [part for part in parts if part.shape[axis]] or [parts[0]]
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        for old_axis, old, joined in reversed(self._joins):  # a history's next value is the end of its last window
            if old_axis == axis and old[1:] == parts[1:] and (extra := old[0].shape[axis] - parts[0].shape[axis]) >= 0:
                if old[0].sliced(axis, extra, parts[0].shape[axis]) == parts[0]:
                    return joined.sliced(axis, extra, shape[axis])
        result, start = self.assembly(parts[0].dtype, shape, _order_like(parts)), 0
        places = []
        for part in parts:
            places.append(result.sliced(axis, start, part.shape[axis]))
            start += part.shape[axis]
        self._write_all(list(zip(places, parts, strict=True)))
        self._joins.append((axis, parts, result))
        return result

    def pad(self, x: View, fill: View, config: Sequence[tuple[int, int, int]]) -> View:
        """As lax.pad: for each axis, the elements before, after and between. Negative ones crop."""
        shape, starts = [], []
        for axis, (before, after, between) in enumerate(config):
            n, step = x.shape[axis], between + 1
            size = before + after + max(n * step - between, 0)
            first = min(max(-(before // step), 0), n)
            count = max(min(n, -((before - size) // step)) - first, 0)
            x = x.sliced(axis, first, count)
            shape.append(size)
            starts.append(before + first * step)
        if not x.size:
            return fill.broadcast(tuple(shape))
        if x.shape == tuple(shape):
            return x
        result = rest = self.assembly(x.dtype, shape, _order_like([x]))
        for axis, (start, n, (_, _, between)) in enumerate(zip(starts, x.shape, config, strict=True)):
            stop = start + (n - 1) * (between + 1) + 1
            self.write(rest.sliced(axis, 0, start), fill)
            self.write(rest.sliced(axis, stop, shape[axis] - stop), fill)
            gaps = rest.sliced(axis, start + 1, stop - start - 1)
            axes = [(n - 1, axis, between + 1) if a == axis else (size, a, 1) for a, size in enumerate(gaps.shape)]
            self.write(gaps.walked([*axes, (between, axis, 1)]), fill)
            rest = rest.sliced(axis, start, n, between + 1)
        self.write(rest, x)
        return result

    def reduce(self, op: str, fn: Callable[..., Expr], views: Sequence[View], count: int) -> View:
        """`op` of `fn` over the last `count` axes, in whichever layout is cheapest. 16-bit floats add up in 32."""
        operands = _common(views)
        rank = len(operands[0].shape) - count
        shape, dtype = operands[0].shape[:rank], fn(*map(load, operands)).dtype
        if dtype in HALVES:
            return self.convert(self.reduce(op, lambda *args: fn(*args).to(FLOAT32), operands, count), dtype)
        if not operands[0].size:
            return neutral(op, dtype).broadcast(shape)
        if math.prod(operands[0].shape[rank:]) == 1:
            return self.map(fn, *(self.reshape(x, shape) for x in operands))
        natural = _order_like([x.walked([(n, a, 1) for a, n in enumerate(shape)]) for x in operands])
        natural = natural if len(operands) == 1 else list(range(rank))
        lane_axes = [axis for axis in reversed(natural) if shape[axis] > 1]

        def cost(option: tuple[int, Sequence[View]]) -> float:
            axis, chosen = option
            nest = _reduction(op, fn, chosen, fresh(dtype, shape, _with_last(natural, axis)))
            copied = sum(new.footprint for new, old in zip(chosen, operands, strict=True) if new is not old)
            surprise = 0 if axis == lane_axes[0] else math.prod(shape)  # readers may have to transpose it back
            return schedule(nest.coalesced(), self.target, -1).cost + _TRANSPOSING * copied + surprise

        options = [(axis, chosen) for axis in lane_axes for chosen in _layouts(operands, axis)]
        axis, chosen = min(options, key=cost) if len(options) > 1 else next(iter(options), (-1, operands))
        for new, old in zip(chosen, operands, strict=True):
            if new is not old:
                distinct = [(n if old.varies(a) else 1, a, 1) for a, n in enumerate(old.shape)]
                self.write(new.walked(distinct), old.walked(distinct))
        result = fresh(dtype, shape, _with_last(natural, axis))
        self.steps.append(Nest(_reduction(op, fn, chosen, result).stores, self.origin))
        return result

    def assign(self, targets: Sequence[View], values: Sequence[View]) -> None:
        """All at once: a value may be a view of any target."""
        written = {target.buffer for target in targets}
        safe = [
            self.copy(x, target.order()) if x != target and x.buffer in written else x
            for target, x in zip(targets, values, strict=True)
        ]
        # Updated clones go last, so that nothing reads them after they have become their targets.
        self._write_all(sorted(zip(targets, safe, strict=True), key=lambda pair: pair[1].buffer in self.clones))

    @contextlib.contextmanager
    def repeat(self, count: int) -> Iterator[View]:
        """A loop around the steps that follow. Gives its counter."""
        counter = fresh(INT32, ())
        with self.block() as body:
            yield counter
        self.steps.append(Repeat(counter, [body], count))


def _with_last(order: Sequence[int], last: int) -> list[int]:
    return sorted(order, key=lambda axis: axis == last)


def _layouts(operands: list[View], axis: int) -> Iterator[list[View]]:
    """The operands as they are, and with those that are not contiguous along `axis` in new buffers that are."""
    yield operands

    def contiguous(x: View) -> View:
        if x.is_constant or (x.strides[axis] in (0, 1) and not x.jumps(axis)):
            return x
        shape = [n if x.varies(a) else 1 for a, n in enumerate(x.shape)]
        return fresh(x.dtype, shape, _with_last(range(len(shape)), axis)).broadcast(x.shape)

    if len(operands) > 1 and (relaid := [contiguous(x) for x in operands]) != operands:
        yield relaid


def _reduction(op: str, fn: Callable[..., Expr], operands: Sequence[View], result: View) -> Nest:
    """The reduced axes are put in the order of the operand that cannot be repacked, and merged where they can be."""
    rank = len(result.shape)
    inner = [axis for axis in _order_like(operands) if axis >= rank]
    inner.sort(key=lambda axis: not any(x.jumps(axis) for x in operands))
    operands = [x.transposed([*range(rank), *inner]) for x in operands]
    depth: Shape = merged_shape(operands, range(rank, rank + len(inner)))

    def merged(x: View) -> View:
        view = x.reshaped(result.shape + depth)
        assert view is not None
        return view

    term = with_views(fn(*map(load, operands)), merged)
    return Nest([Store(result, Reduce(result.dtype, op, depth, term))], None)
