"""Products with a constant matrix, and convolutions with a constant kernel, in one form: `finish(rows(x) @ matrix)`."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define.arrays import Array, take, window
from pulsejax._ir.nodes import Axes, Contract, Convolution
from pulsejax._ir.steps import Read, Tile

_MOST_SLICES = 32  # more taps than this are gathered instead


@dataclasses.dataclass(frozen=True)
class Dense:
    source: int  # which operand has the frames
    summed: tuple[Axes, Axes]  # of that one, and of the weights
    depth: int
    columns: int
    precision: Any

    @property
    def same_rows(self) -> Hashable:
        return self.summed[0]

    def rows(self, x: Array) -> Array:
        return jnp.moveaxis(x, self.summed[0], range(-len(self.summed[0]), 0)).reshape(-1, self.depth)

    def matrix(self, w: Array) -> Array:
        return jnp.moveaxis(w, self.summed[1], range(len(self.summed[1]))).reshape(self.depth, self.columns)

    def finish(self, y: Array, shape: Sequence[int]) -> Array:
        return (y if self.source == 0 else y.T).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Patches:
    """A convolution's input, channels last, as each tap sees it. Taps that only ever see padding are left out."""

    spec: Convolution
    kernel: tuple[int, ...]
    taps: tuple[tuple[int, ...], ...]  # those that are used, along each spatial axis
    source = 0

    @property
    def count(self) -> int:
        return math.prod(map(len, self.taps))

    @property
    def depth(self) -> int:
        return self.count * self.kernel[self.spec.dimension_numbers.rhs_spec[1]]

    @property
    def columns(self) -> int:
        return self.kernel[self.spec.dimension_numbers.rhs_spec[0]]

    @property
    def precision(self) -> Any:
        return self.spec.precision

    @property
    def same_rows(self) -> Hashable:
        spec, sizes = self.spec, tuple(self.kernel[axis] for axis in self.spec.dimension_numbers.rhs_spec[2:])
        return spec.dimension_numbers.lhs_spec, spec.window_strides, spec.padding, spec.rhs_dilation, sizes, self.taps

    def _placed(self, x: Array) -> tuple[Array, list[np.ndarray]]:
        """The padded input, and for each spatial axis the place in it of each position's taps."""
        spec, (lhs, rhs, _) = self.spec, self.spec.dimension_numbers
        x, found = lax.transpose(x, (lhs[0], *lhs[2:], lhs[1])), []
        for k, taps in enumerate(self.taps):
            (before, after), dilation = spec.padding[k], spec.rhs_dilation[k]
            stop = x.shape[1 + k] + after - (self.kernel[rhs[2 + k]] - 1) * dilation
            places = np.arange(-before, stop, spec.window_strides[k])[:, None] + dilation * np.array(taps)
            x = window(x, 1 + k, int(places[0, 0]), int(places[-1, -1] - places[0, 0]) + 1)
            found.append(places - places[0, 0])
        return x, found

    def slices(self, x: Array) -> list[Array]:
        """One array for each tap."""
        (x, places), found = self._placed(x), []
        for columns in itertools.product(*(axis.T for axis in places)):
            part = x
            for axis, column in enumerate(columns, 1):
                part = take(part, axis, column)
            found.append(part)
        return found

    def rows(self, x: Array) -> Array:
        if self.count <= _MOST_SLICES:
            return jnp.concatenate(self.slices(x), -1).reshape(-1, self.depth)
        (x, places), rank = self._placed(x), len(self.taps)
        for k, index in enumerate(places):
            x = take(x, 1 + 2 * k, index)
        order = (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), x.ndim - 1)
        return lax.transpose(x, order).reshape(-1, self.depth)

    def matrix(self, kernel: Array) -> Array:
        rhs = self.spec.dimension_numbers.rhs_spec
        kernel = lax.transpose(kernel, (*rhs[2:], rhs[1], rhs[0]))
        for axis, taps in enumerate(self.taps):
            kernel = take(kernel, axis, np.array(taps))
        return kernel.reshape(-1, self.columns)

    def finish(self, y: Array, shape: Sequence[int]) -> Array:
        out = self.spec.dimension_numbers.out_spec
        order = (out[0], *out[2:], out[1])
        return lax.transpose(y.reshape([shape[axis] for axis in order]), np.argsort(order).tolist())


Linear: TypeAlias = Dense | Patches


def recognise(key: Read, tile: Tile) -> Linear | None:
    """Grouped convolutions are recognised too, but only their slices mean anything."""
    node, operands = tile.node, [k for k in tile.inputs if isinstance(k, Read)]
    if not isinstance(node, (Contract, Convolution)) or operands[0].value.timed == operands[1].value.timed:
        return None
    if any(read.value.dtype != np.float32 or 0 in read.shape for read in (key, *operands)):
        return None
    if isinstance(node, Contract):
        return None if node.batch[0] else _dense(node, operands)
    is_plain = node.batch_group_count == 1 and set(node.lhs_dilation) <= {1} and operands[0].value.timed
    return _patches(node, operands[0].shape, operands[1].shape, key.shape) if is_plain else None


def _dense(node: Contract, operands: Sequence[Read]) -> Dense:
    source, weight = (0, 1) if operands[0].value.timed else (1, 0)
    depth = math.prod(operands[source].shape[axis] for axis in node.contracted[source])
    precision = node.precision[::-1] if source == 1 and type(node.precision) is tuple else node.precision
    summed = tuple(node.contracted[source]), tuple(node.contracted[weight])
    return Dense(source, summed, depth, math.prod(operands[weight].shape) // depth, precision)


def _patches(spec: Convolution, source: Sequence[int], kernel: tuple[int, ...], result: Sequence[int]) -> Patches:
    """Time is never padded here, so the taps that are used are the same at every width."""
    (lhs, rhs, out), used = spec.dimension_numbers, []
    for k, stride in enumerate(spec.window_strides):
        first = spec.rhs_dilation[k] * np.arange(kernel[rhs[2 + k]]) - spec.padding[k][0]
        reached = np.clip(-(first // stride), 0, result[out[2 + k]] - 1) * stride + first
        used.append(tuple(np.flatnonzero((reached >= 0) & (reached < source[lhs[2 + k]])).tolist() or [0]))
    return Patches(spec, kernel, tuple(used))
