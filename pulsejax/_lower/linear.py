"""Products with a constant matrix, and convolutions with a constant kernel, in one form: `finish(rows(x) @ matrix)`."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._plan.sliding import Convolution
from pulsejax._plan.values import Read, Tile
from pulsejax._plan.view import take, window
from pulsejax._trace.graph import Eqn

_MOST_SLICES = 32  # more taps than this are gathered instead


class Linear(NamedTuple):
    source: Read
    weight: Read
    shape: tuple[int, int, int]  # rows, depth and columns
    rows: Callable[[Any], Any]
    same_rows: Hashable  # equal for products whose `rows` do the same
    matrix: Callable[[Any], Any]
    same_matrix: Hashable
    finish: Callable[[Any], Any]
    precision: Any


def _shape(read: Read) -> tuple[int, ...]:
    return read.value.tile_shape(read.spans)


def recognise(key: Read, tile: Tile) -> Linear | None:
    params, operands = getattr(key.value.op, "params", None), [k for k in tile.inputs if isinstance(k, Read)]
    if [type(k) for k in tile.inputs] != [Read, Read] or operands[0].value.timed == operands[1].value.timed:
        return None
    if any(read.value.dtype != np.float32 or 0 in _shape(read) for read in (key, *operands)):
        return None
    if isinstance(params, Eqn) and params.name == "dot_general" and not params.params["dimension_numbers"][1][0]:
        return _product(key, operands, params.params["dimension_numbers"][0], params.params["precision"])
    if isinstance(params, Convolution) and is_plain(params) and params.feature_group_count == 1:
        return _convolution(key, operands[0], operands[1], params) if operands[0].value.timed else None
    return None


def _product(key: Read, operands: Sequence[Read], contracted: Sequence[Sequence[int]], precision: Any) -> Linear:
    side = int(operands[1].value.timed)
    source, weight = operands[side], operands[1 - side]
    ours, theirs = tuple(contracted[side]), tuple(contracted[1 - side])
    depth = math.prod(_shape(source)[axis] for axis in ours)
    rows, columns = math.prod(_shape(source)) // depth, math.prod(_shape(weight)) // depth
    return Linear(
        source,
        weight,
        (rows, depth, columns),
        lambda x: jnp.moveaxis(x, ours, range(-len(ours), 0)).reshape(rows, depth),
        ours,
        lambda w: jnp.moveaxis(w, theirs, range(len(theirs))).reshape(depth, columns),
        theirs,
        lambda y: (y.T if side else y).reshape(_shape(key)),
        precision[::-1] if side and type(precision) is tuple else precision,
    )


def is_plain(spec: Convolution) -> bool:
    return spec.batch_group_count == 1 and set(spec.lhs_dilation) <= {1}


class Patches:
    """A convolution's input, channels last, as each tap sees it. Taps that only ever see padding are left out."""

    def __init__(self, spec: Convolution, source: Sequence[int], kernel: Sequence[int], result: Sequence[int]) -> None:
        self.spec, (lhs, rhs, out) = spec, spec.dimension_numbers
        self.result = [result[axis] for axis in (out[0], *out[2:], out[1])]
        self.taps, self.places = [], []
        for k, count in enumerate(self.result[1:-1]):
            places = spec.window_strides[k] * np.arange(count)[:, None] - spec.padding[k][0]
            places = places + spec.rhs_dilation[k] * np.arange(kernel[rhs[2 + k]])
            used = np.flatnonzero(((places >= 0) & (places < source[lhs[2 + k]])).any(0)).tolist() or [0]
            self.taps.append(tuple(used))
            self.places.append(places[:, used])
        self.count = math.prod(map(len, self.taps))

    def _padded(self, x: Any) -> Any:
        lhs = self.spec.dimension_numbers.lhs_spec
        x = lax.transpose(x, (lhs[0], *lhs[2:], lhs[1]))
        for axis, places in enumerate(self.places, 1):
            x = window(x, axis, int(places.min()), int(np.ptp(places)) + 1)
        return x

    def slices(self, x: Any) -> list[Any]:
        """One array for each tap."""
        x, found = self._padded(x), []
        for columns in itertools.product(*((places - places.min()).T for places in self.places)):
            part = x
            for axis, column in enumerate(columns, 1):
                part = take(part, axis, column)
            found.append(part)
        return found

    def rows(self, x: Any) -> Any:
        if self.count <= _MOST_SLICES:
            return jnp.concatenate(self.slices(x), -1).reshape(math.prod(self.result[:-1]), -1)
        x, rank = self._padded(x), len(self.places)
        for k, places in enumerate(self.places):
            x = take(x, 1 + 2 * k, places - places.min())
        order = (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), x.ndim - 1)
        return lax.transpose(x, order).reshape(math.prod(self.result[:-1]), -1)

    def matrix(self, kernel: Any) -> Any:
        rhs = self.spec.dimension_numbers.rhs_spec
        kernel = lax.transpose(kernel, (*rhs[2:], rhs[1], rhs[0]))
        for axis, taps in enumerate(self.taps):
            kernel = take(kernel, axis, np.array(taps))
        return kernel.reshape(-1, self.result[-1])

    def finish(self, y: Any) -> Any:
        out = self.spec.dimension_numbers.out_spec
        return lax.transpose(y.reshape(self.result), np.argsort((out[0], *out[2:], out[1])).tolist())


def _convolution(key: Read, source: Read, kernel: Read, spec: Convolution) -> Linear:
    patches = Patches(spec, _shape(source), _shape(kernel), _shape(key))
    lhs, rhs, _ = spec.dimension_numbers
    shape = math.prod(patches.result[:-1]), patches.count * _shape(kernel)[rhs[1]], patches.result[-1]
    same_rows = lhs, tuple((places.shape, places.tobytes()) for places in patches.places)
    matrix = patches.matrix, (rhs, *patches.taps)
    return Linear(source, kernel, shape, patches.rows, same_rows, *matrix, patches.finish, spec.precision)


def depthwise(key: Read, tile: Tile) -> tuple[Patches, Read, Read] | None:
    """The parts of a convolution in which each output channel reads one input channel."""
    spec, operands = getattr(key.value.op, "params", None), [k for k in tile.inputs if isinstance(k, Read)]
    if not (
        isinstance(spec, Convolution) and is_plain(spec) and spec.feature_group_count > 1 and len(tile.inputs) == 2
    ):
        return None
    if any(read.value.dtype != np.float32 or 0 in _shape(read) for read in (key, *operands)) or len(operands) != 2:
        return None
    source, kernel = operands
    if kernel.value.timed or _shape(kernel)[spec.dimension_numbers.rhs_spec[1]] != 1:
        return None
    return Patches(spec, _shape(source), _shape(kernel), _shape(key)), source, kernel
