"""Convolution, pooling, and cutting a signal into overlapping frames."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pulsejax._frontends.layers.indexing import Pads, along, cut, on_axis, pad


class Window(NamedTuple):
    """A window that slides over the last axes of an array."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Pads

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.sizes, self.dilations, strict=True)]

    def rounded_up(self) -> "Window":
        """With the padding that admits a last, partial window, unless that would start past the data."""
        axes = zip(self.pads, self.strides, self.spans, strict=True)
        return self._replace(pads=[(before, min(after + step - 1, span - 1)) for (before, after), step, span in axes])

    def reduce(self, x: Array, start: Any, combine: Callable[[Any, Any], Any]) -> Array:
        ones = [1] * (x.ndim - len(self.sizes))
        return lax.reduce_window(
            x,
            np.array(start, x.dtype),
            combine,
            [*ones, *self.sizes],
            [*ones, *self.strides],
            [*[(0, 0)] * len(ones), *self.pads],
            window_dilation=[*ones, *self.dilations],
        )


def conv(x: Array, kernel: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """`kernel` is [outputs, inputs / groups, *taps]."""
    y = lax.conv_general_dilated(x, kernel, window.strides, window.pads, None, window.dilations, None, groups)
    return y if bias is None else y + on_axis(bias, 1, y.ndim)


def conv_transposed(x: Array, kernel: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """`kernel` is [inputs, outputs / groups, *taps]. The window's pads are cropped from the result."""
    inputs, outputs, *taps = kernel.shape
    kernel = kernel.reshape(groups, inputs // groups, outputs, *taps).swapaxes(1, 2)
    kernel = lax.rev(kernel.reshape(groups * outputs, inputs // groups, *taps), range(2, x.ndim))
    pads = [(n - 1 - before, n - 1 - after) for n, (before, after) in zip(window.spans, window.pads, strict=True)]
    y = lax.conv_general_dilated(x, kernel, [1] * len(taps), pads, window.strides, window.dilations, None, groups)
    return y if bias is None else y + on_axis(bias, 1, y.ndim)


def max_pool(x: Array, window: Window, round_up: bool) -> Array:
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    return (window.rounded_up() if round_up else window).reduce(x, lowest, lax.max)


def sum_pool(x: Array, window: Window, round_up: bool) -> Array:
    return (window.rounded_up() if round_up else window).reduce(x, 0, lax.add)


def average_pool(x: Array, window: Window, round_up: bool, count_pads: bool) -> Array:
    """What rounding up adds at the end is never counted."""
    total, wide = sum_pool(x, window, round_up), window.rounded_up() if round_up else window
    counted = window.pads if count_pads else [(0, 0)] * len(window.pads)
    counts: list[Any] = []
    for k, axis in enumerate(range(-len(window.sizes), 0)):
        if tuple(wide.pads[k]) == tuple(counted[k]):
            counts.append(window.sizes[k])
            continue
        starts = jnp.arange(total.shape[axis])[:, None] * window.strides[k] - window.pads[k][0]
        taps = starts + jnp.arange(window.sizes[k]) * window.dilations[k]
        real = (taps >= -counted[k][0]) & (taps < x.shape[axis] + counted[k][1])
        counts.append(on_axis(real.sum(1), axis, x.ndim).astype(x.dtype))
    return total / functools.reduce(jnp.multiply, counts)


def adaptive_pool(x: Array, sizes: Sequence[int], reduce: Callable[..., Array]) -> Array:
    """Reduce the last axes to `sizes`, over bins that overlap where the sizes do not divide."""
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        length = x.shape[axis]
        if size == 1:
            x = reduce(x, axis, keepdims=True)
        elif length % size == 0:
            x = reduce(x.reshape(*x.shape[:axis], size, length // size, *x.shape[axis + 1 :]), axis + 1)
        else:
            bins = [cut(x, axis, k * length // size, -(-(k + 1) * length // size)) for k in range(size)]
            x = jnp.stack([reduce(part, axis) for part in bins], axis)
    return x


def _frame_positions(count: int, size: int, hop: int, dilation: int) -> Array:
    return jnp.arange(count)[:, None] * hop + jnp.arange(size) * dilation


def frames(x: Array, axis: int, size: int, hop: int, dilation: int = 1) -> Array:
    """Replace one axis by two: the frames, and the positions within a frame."""
    count = (x.shape[axis] - (size - 1) * dilation - 1) // hop + 1
    if count < 1:
        raise ValueError(f"a frame of {size} does not fit into {x.shape[axis]} samples")
    return x[along(axis, x, _frame_positions(count, size, hop, dilation))]


def overlap_add(x: Array, axis: int, length: int, hop: int, dilation: int = 1) -> Array:
    """The transpose of `frames`: sum the axes `axis` and `axis + 1` into one of `length`."""
    axis %= x.ndim
    total = jnp.zeros((*x.shape[:axis], length, *x.shape[axis + 2 :]), x.dtype)
    return total.at[along(axis, total, _frame_positions(x.shape[axis], x.shape[axis + 1], hop, dilation))].add(x)


def patches(x: Array, window: Window) -> Array:
    """[batch, channels * taps, patches]"""
    x, rank = pad(x, window.pads), len(window.sizes)
    for k in reversed(range(rank)):
        x = frames(x, 2 + k, window.sizes[k], window.strides[k], window.dilations[k])
    x = x.transpose(0, 1, *range(3, x.ndim, 2), *range(2, x.ndim, 2))
    return x.reshape(x.shape[0], x.shape[1] * math.prod(window.sizes), -1)


def add_patches(x: Array, shape: Sequence[int], window: Window) -> Array:
    """The transpose of `patches`, into positions of `shape`."""
    rank = len(shape)
    padded = [n + before + after for n, (before, after) in zip(shape, window.pads, strict=True)]
    counts = [(n - span) // step + 1 for n, span, step in zip(padded, window.spans, window.strides, strict=True)]
    x = x.reshape(x.shape[0], -1, *window.sizes, *counts)
    x = x.transpose(0, 1, *(axis for k in range(2, 2 + rank) for axis in (k + rank, k)))
    for k in range(rank):
        x = overlap_add(x, 2 + k, padded[k], window.strides[k], window.dilations[k])
    return pad(x, [(-before, -after) for before, after in window.pads])
