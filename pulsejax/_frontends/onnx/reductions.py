"""ONNX operators along an axis: reductions, running totals, softmax and sorting."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pulsejax._frontends.layers import indexing
from pulsejax._frontends.layers.norms import working_dtype
from pulsejax._frontends.onnx.rule import Rule, number


def _reduction(reduce: Callable[..., Array]) -> Rule:
    def rule(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        axes = tuple(axes or ()) if axes or noop_with_empty_axes else None
        return reduce(x.astype(working_dtype(x.dtype)), axes, keepdims=bool(keepdims)).astype(x.dtype)

    return Rule(rule, "axes")


def _sum_of(before: Callable[[Array], Array], after: Callable[[Array], Array]) -> Rule:
    return _reduction(lambda x, axes, keepdims: after(before(x).sum(axes, keepdims=keepdims)))


def _bounds(dtype: Any) -> tuple[Any, Any]:
    if dtype == bool:
        return False, True
    return (-jnp.inf, jnp.inf) if jnp.issubdtype(dtype, jnp.floating) else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def _extreme(reduce: Callable[..., Array], end: int) -> Rule:
    """Of no elements, it is that end of the dtype's range."""
    return _reduction(
        lambda x, axes, keepdims: reduce(x, axes, keepdims=keepdims, initial=None if x.size else _bounds(x.dtype)[end])
    )


def _position(locate: Callable[..., Array]) -> Rule:
    def rule(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        if select_last_index:
            return x.shape[axis] - 1 - locate(jnp.flip(x, axis), axis, keepdims=bool(keepdims))
        return locate(x, axis, keepdims=bool(keepdims))

    return Rule(rule)


def _running(accumulate: Callable[..., Array], start: int) -> Rule:
    def rule(x: Array, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Array:
        axis = number(axis) % x.ndim
        if exclusive:
            x = indexing.pad(x, [(-1, 1) if reverse else (1, -1), *[(0, 0)] * (x.ndim - 1 - axis)], value=start)
        return accumulate(x, axis, bool(reverse))

    return Rule(rule, "axis")


def _softmax(normalise: Callable[[Array, int], Array]) -> Rule:
    def rule(x: Array, *, axis: int | None = None, opset: int) -> Array:
        if opset >= 13:
            return normalise(x, -1 if axis is None else axis)
        axis = 1 if axis is None else axis  # and all later ones with it
        return normalise(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)

    return Rule(rule)


def _log_softmax(x: Array, axis: int) -> Array:
    """The largest term is kept out of the sum, so that a result near zero keeps its digits."""
    wide = x.astype(working_dtype(x.dtype))
    gaps = wide - wide.max(axis, keepdims=True)
    ties = (gaps == 0).sum(axis, keepdims=True) - 1
    return (gaps - jnp.log1p(jnp.where(gaps == 0, 0, jnp.exp(gaps)).sum(axis, keepdims=True) + ties)).astype(x.dtype)


def _top(x: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    return indexing.top(x, number(k), axis, bool(largest))


RULES = {
    "ReduceSum": _reduction(jnp.sum),
    "ReduceMean": _reduction(jnp.mean),
    "ReduceProd": _reduction(jnp.prod),
    "ReduceMax": _extreme(jnp.max, 0),
    "ReduceMin": _extreme(jnp.min, 1),
    "ReduceL1": _sum_of(jnp.abs, jnp.positive),
    "ReduceL2": _sum_of(jnp.square, jnp.sqrt),
    "ReduceSumSquare": _sum_of(jnp.square, jnp.positive),
    "ReduceLogSum": _sum_of(jnp.positive, jnp.log),
    "ReduceLogSumExp": _reduction(jax.nn.logsumexp),
    "ArgMax": _position(jnp.argmax),
    "ArgMin": _position(jnp.argmin),
    "CumSum": _running(lax.cumsum, 0),
    "CumProd": _running(lax.cumprod, 1),
    "Softmax": _softmax(jax.nn.softmax),
    "LogSoftmax": _softmax(_log_softmax),
    "Hardmax": _softmax(lambda x, axis: jax.nn.one_hot(x.argmax(axis), x.shape[axis], dtype=x.dtype, axis=axis)),
    "TopK": Rule(_top, "k"),
}
