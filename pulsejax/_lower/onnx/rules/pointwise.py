"""Primitives that work element by element."""

import functools
from collections.abc import Sequence

import numpy as np

from pulsejax._lower.flat import pointwise
from pulsejax._lower.flat.expressions import FLOAT32
from pulsejax._lower.flat.graphs import Unsupported, rule
from pulsejax._lower.onnx.builder import Builder, Tensor, long_axes
from pulsejax._lower.onnx.elements import converted, map_all, mapped
from pulsejax._lower.onnx.translate import REAL
from pulsejax._trace.graph import Eqn


@rule(REAL, pointwise.NAMES)
def _operation(b: Builder, eqn: Eqn, *args: Tensor) -> Tensor | Sequence[Tensor]:
    if eqn.name == "select_n" and len(args) == 3 and args[0].shape == args[2].shape:
        test, scaled, x = (b.only(y, long_axes(y.shape)) for y in args)
        if slope := _leak(test, scaled, x):
            return b.reshape(b.op("PRelu", [x, slope], x.shape), args[2].shape)
    return map_all(b, functools.partial(pointwise.formula, eqn), *args)


def _leak(test: Tensor, scaled: Tensor, x: Tensor) -> Tensor | None:
    """The slope, if this is `where(x > 0, x, slope * x)`. Only with a positive one does the side of zero not matter."""
    if not (test.node and test.node.op in ("Greater", "GreaterOrEqual") and scaled.node and scaled.node.op == "Mul"):
        return None
    compared, zero = filter(None, test.node.inputs)
    others = [y for y in scaled.node.inputs if y and y.name != x.name]
    if x.dtype != FLOAT32 or compared.name != x.name or zero.values is None or zero.values.any() or len(others) != 1:
        return None
    slope = others[0].values
    is_same = slope is not None and ((slope > 0) & (slope < np.inf)).all()
    return others[0] if is_same else None


@rule(REAL, "convert_element_type")
def _convert(b: Builder, eqn: Eqn, x: Tensor) -> Tensor:
    return converted(b, x, eqn.outputs[0].dtype)


@rule(REAL, "bitcast_convert_type")
def _bitcast(b: Builder, eqn: Eqn, x: Tensor) -> Tensor:
    dtype = eqn.outputs[0].dtype
    if dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("a bitcast to another width")
    return mapped(b, lambda x: x.viewed(dtype), x)
