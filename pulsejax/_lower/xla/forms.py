"""The nodes that tuning adds, and what they compute. Each gives what the node that it replaces gives."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define import reductions
from pulsejax._define.arrays import Array
from pulsejax._define.compute import compute as compute_plain
from pulsejax._ir.monoids import Monoid, is_float
from pulsejax._ir.nodes import Axes, Buffer, Capture, Contract, Fold, Node, OverKeys
from pulsejax._lower import rings
from pulsejax._lower.derivatives import DifferentiableRunner
from pulsejax._lower.xla import filters
from pulsejax._lower.xla.linear import Linear, Patches

PANEL = 64  # columns that the matrix kernel holds in registers
PANEL_ROWS = range(2, 65)  # with fewer there is nothing to reuse; with more, the kernel's own packing pays off
_SUMMED_LENGTHS = range(33, 4097)


class Layout(enum.Enum):
    """How the weights of a product are stored."""

    MATRIX = enum.auto()
    TRANSPOSED = enum.auto()
    PANELS = enum.auto()  # an array for each
    STACK = enum.auto()  # one array of panels


@dataclasses.dataclass(frozen=True)
class Weights(Node):
    """The matrices of several products side by side, or number `panel` of their panels."""

    parts: tuple[Linear, ...]
    layout: Layout
    panel: int = 0


@dataclasses.dataclass(frozen=True)
class Product(Node):
    """The rows of its first input, times the weights."""

    linear: Linear
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Columns(Node):
    """One result's share of a product."""

    linear: Linear
    start: int


@dataclasses.dataclass(frozen=True)
class ShiftedSums(Node):
    """A convolution in which each output channel reads one input channel."""

    patches: Patches


@dataclasses.dataclass(frozen=True)
class RowSums(Node):
    """A sum over the last axis, as a product with ones: one vectorised call, where XLA's reduction makes two."""

    original: Fold | OverKeys


@dataclasses.dataclass(frozen=True)
class Doubling(Node):
    """A long window along time, from windows of 1, 2, 4, ... frames, each made of two of the last."""

    monoid: Monoid
    axis: int
    taps: int
    stride: int


@dataclasses.dataclass(frozen=True)
class TopOne(Node):
    """`top_k` for k = 1 as one pass along `axis`. On half floats and integers, XLA would sort the whole row."""

    axis: int


@dataclasses.dataclass(frozen=True)
class CachedProduct(Node):
    """A product as `[batch, rows, depth] @ [batch, depth, columns]`, with operand number `cache` on the right."""

    original: Contract | OverKeys
    cache: int
    orders: tuple[Axes, Axes]  # of the other operand's axes, and of the cache's


@dataclasses.dataclass(frozen=True)
class InLayout(Node):
    """A read or write of a buffer whose axes are kept in `order`. XLA cancels the transposes against others."""

    original: Buffer
    order: Axes


class Permuted(NamedTuple):
    """A cache in its layout. Put back in order before it enters a body, all of it would be copied."""

    array: Array
    order: Axes


def in_order(x: Any) -> Any:
    return lax.transpose(x.array, np.argsort(x.order).tolist()) if isinstance(x, Permuted) else x


def compute(node: Node, shape: tuple[int, ...], dtype: Any, inputs: Sequence[Any]) -> Any:
    match node:
        case Weights():
            return _weights(node, inputs)
        case Product(linear, layout):
            return _multiply(linear.rows(inputs[0]), inputs[1:], layout, linear.precision)
        case Columns(linear, start):
            return linear.finish(inputs[0][:, start : start + linear.columns], shape)
        case ShiftedSums(patches):
            x, w = inputs
            shifted = (jnp.repeat(part, patches.columns // part.shape[-1], -1) for part in patches.slices(x))
            return patches.finish(functools.reduce(jnp.add, (x * w[tap] for tap, x in enumerate(shifted))), shape)
        case RowSums(original) | CachedProduct(original):
            inner = _row_sums if isinstance(node, RowSums) else functools.partial(_cache_last, node)
            if isinstance(original, OverKeys):
                return reductions.over_keys(original, inputs, inner)
            return inner(original, inputs)
        case filters.KernelSpectra(found):
            return filters.kernel_spectra(found, *inputs)
        case filters.Partitioned(found):
            return filters.partitioned(found, shape, inputs)
        case Doubling():
            return _doubling(node, *inputs)
        case TopOne(axis):
            return _top_one(axis, *inputs)
        case InLayout(original, order):
            moved = dataclasses.replace(original, axis=order.index(original.axis))
            arrays = [x.array if isinstance(x, Permuted) else lax.transpose(x, order) if x.ndim else x for x in inputs]
            result = Permuted(compute(moved, shape and tuple(shape[axis] for axis in order), dtype, arrays), order)
            return result if isinstance(original, Capture) else in_order(result)
        case rings.RingRead() | rings.RingWrite():
            return rings.access(node, shape, inputs)
    return compute_plain(node, shape, dtype, inputs, DifferentiableRunner)


def _weights(node: Weights, arrays: Sequence[Array]) -> Array:
    joined = jnp.concatenate([part.matrix(w) for part, w in zip(node.parts, arrays, strict=True)], 1)
    if node.layout is Layout.STACK:
        return joined.reshape(len(joined), -1, PANEL).swapaxes(0, 1)
    return joined[:, node.panel * PANEL : (node.panel + 1) * PANEL] if node.layout is Layout.PANELS else joined


def _multiply(x: Array, ws: Sequence[Array], layout: Layout, precision: Any) -> Array:
    w, matmul = ws[0], functools.partial(jnp.matmul, precision=precision)
    if layout is Layout.TRANSPOSED:
        # The barriers stop XLA from folding the transposes back, and then transposing the weights at every step.
        return lax.optimization_barrier(matmul(w, lax.optimization_barrier(x.T))).T
    if layout is not Layout.STACK:
        return jnp.concatenate([matmul(x, panel) for panel in ws], 1)
    if len(x) >= PANEL_ROWS.stop:
        return matmul(x, w.swapaxes(0, 1).reshape(x.shape[1], -1))
    return matmul(jnp.broadcast_to(x, (len(w), *x.shape)), w).swapaxes(0, 1).reshape(len(x), -1)


def _row_sums(node: Fold | Contract, inputs: Sequence[Array]) -> Array:
    (x,) = inputs
    if x.shape[-1] not in _SUMMED_LENGTHS:
        return reductions.reduced(node, inputs)
    ones = jnp.ones(x.shape[-1], x.dtype)
    return jnp.matmul(x.reshape(-1, x.shape[-1]), ones, precision=lax.Precision.HIGHEST).reshape(x.shape[:-1])


def _top_one(axis: int, x: Array) -> tuple[Array, Array]:
    order = x
    if is_float(x.dtype):  # top_k orders floats by their bits, which tells the zeros and the NaNs apart
        bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
        order = jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
    index = jnp.expand_dims(lax.argmax(order, axis, np.int32), axis)
    return jnp.take_along_axis(x, index, axis, mode="promise_in_bounds"), index


def _cache_last(node: CachedProduct, product: Fold | Contract, inputs: Sequence[Array]) -> Array:
    assert isinstance(product, Contract)
    x, cache = lax.transpose(inputs[1 - node.cache], node.orders[0]), lax.transpose(inputs[node.cache], node.orders[1])
    batch, depth = tuple(range(len(product.batch[0]))), len(product.contracted[0])
    summed = tuple(range(x.ndim - depth, x.ndim)), tuple(range(len(batch), len(batch) + depth))
    y = reductions.reduced(dataclasses.replace(product, contracted=summed, batch=(batch, batch)), [x, cache])
    rows = range(len(batch), x.ndim - depth)
    return y if node.cache == 1 else jnp.moveaxis(y, rows, range(y.ndim - len(rows), y.ndim))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _doubling(node: Doubling, x: Array) -> Array:
    axis, combine = node.axis, reductions.COMBINE[node.monoid]
    count, start, size = x.shape[axis] - node.taps + 1, 0, 1
    parts: list[Array] = []
    while size <= node.taps:
        if node.taps & size:
            parts.append(lax.slice_in_dim(x, start, start + count, node.stride, axis))
            start += size
        if 2 * size <= node.taps:
            x = combine(lax.slice_in_dim(x, 0, -size, axis=axis), lax.slice_in_dim(x, size, None, axis=axis))
        size *= 2
    return functools.reduce(combine, parts)


@_doubling.defjvp
def _(node: Doubling, xs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    if node.monoid is Monoid.SUM:
        return _doubling(node, *xs), _doubling(node, *tangents)

    def pooled(x: Array) -> Array:
        """Its derivative picks one of a window's tied frames, where doubling would split it among them."""
        taps, strides = ([n if axis == node.axis else 1 for axis in range(x.ndim)] for n in (node.taps, node.stride))
        return lax.reduce_window(x, node.monoid.identity(x.dtype), reductions.COMBINE[node.monoid], taps, strides)

    return _doubling(node, *xs), jax.jvp(pooled, xs, tangents)[1]
