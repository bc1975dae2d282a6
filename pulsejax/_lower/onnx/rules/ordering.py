"""Sorting and selection. TopK and ArgMax keep the order of ties, but leave that of NaN open, so they get none."""

from collections.abc import Sequence

import numpy as np

from pulsejax._lower.flat.expressions import INT32, Expr, apply, is_float, where
from pulsejax._lower.flat.graphs import rule, shape_of
from pulsejax._lower.onnx.builder import INT64, Builder, Tensor, blank
from pulsejax._lower.onnx.elements import converted, map_all, mapped
from pulsejax._lower.onnx.rules.windows import reduced, widened
from pulsejax._lower.onnx.translate import REAL
from pulsejax._trace.graph import Eqn


def _keys(b: Builder, x: Tensor, zeros_differ: bool) -> Sequence[Tensor]:
    """The number, with infinity for NaN, and then what orders those that it leaves equal."""

    def of_float(x: Expr) -> list[Expr]:
        sign = apply("with_sign", 1, x) if zeros_differ else 0
        return [where(x.eq(x), x, np.inf), where(x.eq(x), sign, x.ne(x).to(x.dtype) + 1)]

    return map_all(b, of_float, widened(b, x)) if is_float(x.dtype) else [widened(b, x)]


def _along(b: Builder, x: Tensor, order: Tensor | None, axis: int) -> Tensor:
    return x if order is None else b.op("GatherElements", [x, order], order.shape, axis=axis)


def _order(b: Builder, keys: Sequence[Tensor], axis: int, count: int, is_descending: bool) -> Tensor:
    """The first `count` places, by one stable sort for each key, from the last."""
    order = None
    for k in reversed(range(len(keys))):
        shape = [count if a == axis and k == 0 else n for a, n in enumerate(keys[k].shape)]
        inputs, outputs = (
            [_along(b, keys[k], order, axis), [shape[axis]]],
            [blank(keys[k].dtype, shape), blank(INT64, shape)],
        )
        _, places = b.node("TopK", inputs, outputs, axis=axis, largest=int(is_descending))
        order = places if order is None else _along(b, order, places, axis)
    assert order is not None
    return order


@rule(REAL, "sort")
def _sort(b: Builder, eqn: Eqn, *arrays: Tensor) -> list[Tensor]:
    axis = eqn.params["dimension"]
    keys = [key for x in arrays[: eqn.params["num_keys"]] for key in _keys(b, x, zeros_differ=False)]
    order = _order(b, keys, axis, arrays[0].shape[axis], is_descending=False)
    return [_along(b, x, order, axis) for x in arrays]


@rule(REAL, "top_k")
def _top_k(b: Builder, eqn: Eqn, x: Tensor) -> list[Tensor]:
    axis = eqn.params.get("axis", -1) % len(x.shape)
    order = _order(b, _keys(b, x, zeros_differ=True), axis, eqn.params["k"], is_descending=True)
    return [_along(b, x, order, axis), converted(b, order, INT32)]


@rule(REAL, "argmax argmin")
def _arg(b: Builder, eqn: Eqn, x: Tensor) -> Tensor:
    (axis,), shape = eqn.params["axes"], shape_of(eqn.outputs[0])

    def first(op: str, x: Tensor) -> Tensor:
        return b.op(op, [widened(b, x)], shape, INT64, axis=axis, keepdims=0)

    best = first("ArgMax" if eqn.name == "argmax" else "ArgMin", x)
    if is_float(x.dtype):  # NaN beats every number
        is_nan = mapped(b, lambda x: x.ne(x), x)
        best = mapped(b, where, reduced(b, "or", is_nan, [axis]), first("ArgMax", is_nan), best)
    return converted(b, best, eqn.outputs[0].dtype)
