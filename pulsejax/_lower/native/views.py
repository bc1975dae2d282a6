"""Flat buffers, and strided views of them. Slices, transposes, broadcasts, windows and gathers are all views."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pulsejax._lower.flat.graphs import Shape
from pulsejax._lower.native.stock import Stock, Weight

# Of a new view: its size, the old axis that it walks or None to repeat, and its step.
Axis = tuple[int, int | None, int]


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    dtype: np.dtype
    size: int
    values: np.ndarray | Weight | None = None  # a constant's
    is_external: bool = False  # the caller's memory: an input, an output or state
    is_assembled: bool = False  # no element is written twice, so writes may be reordered

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Lookup(NamedTuple):
    """A part of an address that only the run knows. `position` is int32, and already clamped to 0..`most`."""

    position: View
    stride: int
    most: int


class View(NamedTuple):
    """Strides count elements, and are 0 on axes of size 1, so that equal views compare equal."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    lookups: tuple[Lookup, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.buffer.values is not None and not self.lookups

    @property
    def is_known(self) -> bool:
        """Whether it is a constant that is the same in every model of the plan."""
        return self.is_constant and not isinstance(self.buffer.values, Weight)

    @property
    def footprint(self) -> int:
        """The elements that it reads, counting none twice for a broadcast."""
        return math.prod(n for axis, n in enumerate(self.shape) if self.varies(axis))

    def varies(self, axis: int) -> bool:
        return self.strides[axis] != 0 or self.jumps(axis)

    def jumps(self, axis: int) -> bool:
        return any(lookup.position.varies(axis) for lookup in self.lookups)

    def positions(self) -> Iterator[View]:
        for lookup in self.lookups:
            yield lookup.position
            yield from lookup.position.positions()

    def is_in_bounds(self) -> bool:
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        reaches += [lookup.most * lookup.stride for lookup in self.lookups]
        first, last = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.offset + first >= 0 and self.offset + last < self.buffer.size

    def array(self, stock: Stock | None = None) -> np.ndarray:
        """A constant's elements, with no copy. One that is not known needs its model's `stock`."""
        values = self.buffer.values
        assert values is not None and not self.lookups and (self.size == 0 or self.is_in_bounds())
        values = values if stock is None else stock[values]
        assert isinstance(values, np.ndarray)
        size, memory = self.dtype.itemsize, values.reshape(-1).view(np.uint8)
        return np.ndarray(self.shape, self.dtype, memory, self.offset * size, [n * size for n in self.strides])

    def walked(self, axes: Sequence[Axis], starts: Sequence[int] = ()) -> View:
        """The view along `axes`, from the element at `starts`."""
        strides = tuple(0 if n == 1 or axis is None else self.strides[axis] * step for n, axis, step in axes)
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=False))
        lookups = tuple(lookup._replace(position=lookup.position.walked(axes, starts)) for lookup in self.lookups)
        return View(self.buffer, tuple(n for n, _, _ in axes), strides, offset, lookups)

    def transposed(self, order: Sequence[int]) -> View:
        return self.walked([(self.shape[axis], axis, 1) for axis in order])

    def moved(self, axis: int, place: int) -> View:
        order = list(range(len(self.shape)))
        order.insert(place % len(order), order.pop(axis))
        return self.transposed(order)

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> View:
        axis %= len(self.shape)
        axes = [(size, a, step) if a == axis else (n, a, 1) for a, n in enumerate(self.shape)]
        return self.walked(axes, [0] * axis + [start])

    def flipped(self, axis: int) -> View:
        return self.sliced(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def at(self, axis: int, index: int) -> View:
        axis %= len(self.shape)
        return self.walked([(n, a, 1) for a, n in enumerate(self.shape) if a != axis], [0] * axis + [index])

    def broadcast(self, shape: Sequence[int], places: Sequence[int] | None = None) -> View:
        """`places` says where each axis goes. By default they are the last ones."""
        if self.shape == shape and places is None:
            return self
        places = range(len(shape) - len(self.shape), len(shape)) if places is None else places
        source = {place: axis for axis, place in enumerate(places) if self.shape[axis] != 1}
        return self.walked([(n, source.get(place), 1) for place, n in enumerate(shape)])

    def shifted(self, position: View, stride: int, most: int) -> View:
        """Moved by `position` strides."""
        if position.is_known and position.footprint == 1:
            return self._replace(offset=self.offset + stride * int(position.array().flat[0]))
        lookup = Lookup(position.broadcast(self.shape), stride, most)
        return self._replace(lookups=(*self.lookups, lookup)) if stride else self

    def picked(self, axis: int, position: View) -> View:
        """`at` an index that only the run knows, and that is inside the axis."""
        assert not self.jumps(axis)
        return self.at(axis, 0).shifted(position, self.strides[axis], self.shape[axis] - 1)

    def merges(self, outer: int, inner: int) -> bool:
        is_even = self.strides[outer] == self.strides[inner] * self.shape[inner]
        return is_even and all(lookup.position.merges(outer, inner) for lookup in self.lookups)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """None if that takes a copy."""
        if self.shape == shape:
            return self
        old = [axis for axis, n in enumerate(self.shape) if n != 1]
        axes: list[Axis] = []
        innermost, outermost, used, available = 0, 0, 1, 1
        for n in reversed(shape):
            if n != 1 and used == available:
                innermost = outermost = old.pop()
                used, available = 1, self.shape[innermost]
            while available % (used * n):
                if not self.merges(old[-1], outermost):
                    return None
                outermost = old.pop()
                available *= self.shape[outermost]
            axes.append((n, innermost, used))
            used *= n
        return self.walked(axes[::-1])

    def order(self) -> list[int]:
        """Its axes as they lie in memory, outermost first. Those with no stride keep their places."""
        strided = [axis for axis, stride in enumerate(self.strides) if stride]
        ranked = iter(sorted(strided, key=lambda axis: -abs(self.strides[axis])))
        return [next(ranked) if stride else axis for axis, stride in enumerate(self.strides)]


def dense(buffer: Buffer, shape: Sequence[int], order: Sequence[int] | None = None, step: int = 1) -> View:
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = 0 if shape[axis] == 1 else step
        step *= shape[axis]
    return View(buffer, tuple(shape), tuple(strides))


def fresh(dtype: np.dtype, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
    return dense(Buffer(np.dtype(dtype), math.prod(shape)), shape, order)


def constant(values: object, dtype: np.dtype | type | str | None = None) -> View:
    array = np.asarray(values, dtype, order="C")
    return dense(Buffer(array.dtype, array.size, array.reshape(-1)), array.shape)


def copied(x: View, dtype: np.dtype) -> View:
    """A constant in row-major order, and perhaps widened."""
    weight = x.buffer.values
    if not isinstance(weight, Weight):
        return constant(x.array(), dtype)
    narrower = weight.narrower if dtype == x.dtype else (x.dtype,)
    copy = Weight(x.shape, dtype, lambda stock: np.asarray(x.array(stock), dtype, order="C"), narrower)
    return dense(Buffer(dtype, x.size, copy), x.shape)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
