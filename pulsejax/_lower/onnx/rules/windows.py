"""Products, convolutions, pooling and reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._lower.flat.expressions import BOOL, FLOAT32, INT32, identity, is_float, where
from pulsejax._lower.flat.graphs import MONOIDS, ArrayType, Unsupported, part_dtype, rule, shape_of, sum_dtype
from pulsejax._lower.onnx.builder import Builder, Tensor, carrier, long_axes
from pulsejax._lower.onnx.elements import applied, converted, mapped
from pulsejax._lower.onnx.translate import REAL, call
from pulsejax._trace.graph import Eqn

_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_OF_BOOLEANS = {"and": "min", "or": "max", "xor": "add"}
_CUMULATIVE: dict[str, Callable[..., Any]] = {
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumlogsumexp": jnp.logaddexp,
}


def widened(b: Builder, x: Tensor) -> Tensor:
    """As the number that is stored, with no rounding or wrapping to follow."""
    return converted(b, x, INT32) if x.dtype == BOOL else x.as_type(carrier(x.dtype))


def reduced(b: Builder, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    shape = [n for axis, n in enumerate(x.shape) if axis not in axes]
    if math.prod(shape) == x.size:
        return b.reshape(x, shape)
    if op not in _REDUCTIONS and x.dtype != BOOL:
        raise Unsupported(f"reduce_{op} on {x.dtype}")
    if op in ("add", "mul") and x.dtype.kind in "iu":
        return _wrapping(b, op, x, axes)
    kept = long_axes(x.shape)
    inputs = [b.only(widened(b, x), kept), [k for k, axis in enumerate(kept) if axis in axes]]
    total = b.op(_REDUCTIONS[_OF_BOOLEANS.get(op, op)], inputs, [n for n in shape if n != 1], keepdims=0)
    total = b.reshape(total, shape)
    if op == "xor":
        total = mapped(b, lambda count: count & 1, total)
    if op in ("max", "min") and is_float(x.dtype):  # a runtime may pass over NaN
        has_nan = reduced(b, "or", mapped(b, lambda x: x.ne(x), x), axes)
        total = mapped(b, lambda has_nan, total: where(has_nan, np.nan, total), has_nan, total)
    return converted(b, total, x.dtype)


def _wrapping(b: Builder, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """ONNX Runtime's reductions of integers saturate. Its running sums and its products wrap."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    rows = b.reshape(b.transpose(x, [*axes, *kept]), [math.prod(x.shape[a] for a in axes), *(x.shape[a] for a in kept)])
    return b.at(_running(b, "cumsum" if op == "add" else "cumprod", rows, 0, False), 0, rows.shape[0] - 1)


@rule(REAL, " ".join(f"reduce_{name}" for name in MONOIDS))
def _reduce(b: Builder, eqn: Eqn, x: Tensor) -> Tensor:
    return reduced(b, MONOIDS[eqn.name.removeprefix("reduce_")], x, eqn.params["axes"])


@rule(REAL, "reduce_window_sum reduce_window_max reduce_window_min")
def _pool(b: Builder, eqn: Eqn, x: Tensor) -> Tensor:
    op = MONOIDS[eqn.name.removeprefix("reduce_window_")]
    wide = x.as_type(carrier(x.dtype))
    return converted(
        b, _pooled(b, eqn, op, wide, b.full(ArrayType((), wide.dtype), identity(op, x.dtype).value)), x.dtype
    )


@rule(REAL, "reduce reduce_window")
def _fold(b: Builder, eqn: Eqn, x: Tensor, *others: Tensor) -> Tensor:
    """By the user's own function, if that is one operation for which a value may count twice."""
    body = eqn.params["jaxpr"]
    (op, *more), start = [inner.name for inner in body.eqns] or [""], others[-1]
    if more or len(others) > 1 or op not in ("and", "or", "max", "min") or set(body.eqns[0].inputs) != set(body.inputs):
        raise Unsupported(f"{eqn.name} with a function of its own")
    y = reduced(b, op, x, eqn.params["dimensions"]) if eqn.name == "reduce" else _pooled(b, eqn, op, x, start)
    return applied(b, op, y, start)


def _pooled(b: Builder, eqn: Eqn, op: str, x: Tensor, fill: Tensor) -> Tensor:
    """One axis after another."""
    p = eqn.params
    y = b.pad(x, fill, [(*edges, n - 1) for edges, n in zip(p["padding"], p["base_dilation"], strict=True)])
    slides = zip(
        shape_of(eqn.outputs[0]), p["window_strides"], p["window_dimensions"], p["window_dilation"], strict=True
    )
    for axis, (outputs, stride, taps, dilation) in enumerate(slides):
        if (outputs, taps) != (y.shape[axis], 1):
            index = np.add.outer(dilation * np.arange(taps), stride * np.arange(outputs)).astype(np.int32)
            y = reduced(b, op, b.take(y, b.constant(index), axis), [axis])
    return y


def _running(b: Builder, name: str, x: Tensor, axis: int, is_reversed: bool) -> Tensor:
    if name == "cumsum":
        y = b.op("CumSum", [widened(b, x), axis], x.shape, reverse=int(is_reversed))
    else:
        wide = widened(b, x) if is_float(x.dtype) else x
        (y,) = call(b, lambda x: [lax.associative_scan(_CUMULATIVE[name], x, is_reversed, axis)], wide)
    return converted(b, y, x.dtype)


@rule(REAL, " ".join(["cumsum", *_CUMULATIVE]))
def _cumulative(b: Builder, eqn: Eqn, x: Tensor) -> Tensor:
    return _running(b, eqn.name, x, eqn.params["axis"], eqn.params["reverse"])


def matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """`y` is one matrix, or has the batch axes of `x`."""
    shape = (*x.shape[:-1], y.shape[-1])
    kept = long_axes(x.shape, len(shape) - 1)
    if y.size == math.prod(y.shape[-2:]):
        x, y = b.only(x, kept), b.reshape(y, y.shape[-2:])
    return b.reshape(b.op("MatMul", [x, y], (*x.shape[:-1], y.shape[-1])), shape)


def _factors(b: Builder, eqn: Eqn, *factors: Tensor) -> list[Tensor]:
    return [widened(b, converted(b, x, sum_dtype(eqn))) for x in factors]


@rule(REAL, "dot_general")
def _dot(b: Builder, eqn: Eqn, *factors: Tensor) -> Tensor:
    (summed, batch), xs = eqn.params["dimension_numbers"], _factors(b, eqn, *factors)
    free = [[a for a in range(len(x.shape)) if a not in (*summed[k], *batch[k])] for k, x in enumerate(xs)]
    # A runtime lays a constant out for speed only if it is on the right.
    left, right = (1, 0) if xs[0].values is not None and xs[0].size > xs[1].size else (0, 1)

    def sizes(k: int, axes: Sequence[Sequence[int]]) -> list[int]:
        return [xs[k].shape[axis] for axis in axes[k]]

    batches, rows, columns, depth = sizes(0, batch), sizes(left, free), sizes(right, free), math.prod(sizes(0, summed))
    x = b.transpose(xs[left], [*batch[left], *free[left], *summed[left]])
    y = b.transpose(xs[right], [*batch[right], *summed[right], *free[right]])
    x = b.reshape(x, [*batches, math.prod(rows), depth] if batches else [*rows, depth])
    z = b.reshape(matmul(b, x, b.reshape(y, [*batches, depth, math.prod(columns)])), [*batches, *rows, *columns])
    if left == 1:
        axes = range(len(z.shape))
        z = b.transpose(
            z, [*axes[: len(batches)], *axes[len(batches + rows) :], *axes[len(batches) : len(batches + rows)]]
        )
    return converted(b, z, part_dtype(eqn.outputs[0].dtype))


@rule(REAL, "conv_general_dilated")
def _convolve(b: Builder, eqn: Eqn, *factors: Tensor) -> Tensor:
    p, (x, kernel) = eqn.params, _factors(b, eqn, *factors)
    if p["batch_group_count"] != 1:
        raise Unsupported("a convolution with batch groups")
    x_order, kernel_order, out_order = p["dimension_numbers"]
    shape = [shape_of(eqn.outputs[0])[axis] for axis in out_order]
    y = _convolved(b, eqn, b.transpose(x, x_order), b.transpose(kernel, kernel_order), shape)
    return converted(b, b.transpose(y, np.argsort(out_order).tolist()), part_dtype(eqn.outputs[0].dtype))


def _convolved(b: Builder, eqn: Eqn, x: Tensor, kernel: Tensor, shape: Sequence[int]) -> Tensor:
    """The batch and the channels come first."""
    p, taps = eqn.params, kernel.shape[2:]
    groups, strides, spreads = p["feature_group_count"], list(p["window_strides"]), list(p["lhs_dilation"])
    edges, dilations = np.reshape(p["padding"], (-1, 2)).T, list(p["rhs_dilation"])
    is_product = groups == 1 and math.prod([*taps, *strides]) == 1
    if x.dtype != FLOAT32 and not is_product:
        raise Unsupported(f"a convolution in {x.dtype}")
    crops = (np.array(taps) - 1) * dilations - edges
    if not is_product and max(spreads) > 1 and max(strides) == 1 and (crops >= 0).all() and kernel.values is not None:
        grouped = np.flip(kernel.values, tuple(range(2, len(shape)))).reshape(groups, -1, *kernel.shape[1:])
        inputs = [x, b.constant(grouped.swapaxes(1, 2).reshape(x.shape[1], -1, *taps))]
        pads = crops.ravel().tolist()
        return b.op("ConvTranspose", inputs, shape, group=groups, strides=spreads, dilations=dilations, pads=pads)
    own = edges if not is_product and (edges >= 0).all() else np.zeros_like(edges)
    config = [(lo, hi, n - 1) for (lo, hi), n in zip((edges - own).T.tolist(), spreads, strict=True)]
    x = b.pad(x, b.full(ArrayType((), x.dtype), 0), [(0, 0, 0), (0, 0, 0), *config])
    if is_product:
        matrix = b.transpose(b.reshape(kernel, kernel.shape[:2]), [1, 0])
        return b.move(matmul(b, b.move(x, 1, -1), matrix), -1, 1)
    pads = own.ravel().tolist()
    return b.op("Conv", [x, kernel], shape, group=groups, strides=strides, dilations=dilations, pads=pads)
