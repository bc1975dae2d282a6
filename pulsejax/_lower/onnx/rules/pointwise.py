"""Primitives that work element by element."""

import functools
from collections.abc import Sequence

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
    """The slope, if this is `where(x > 0, x, slope * x)`. The two are the same at zero while the slope is finite."""
    if not (test.node and scaled.node and scaled.node.op == "Mul" and x.dtype == FLOAT32):
        return None
    if test.node.op not in ("Greater", "GreaterOrEqual"):
        return None
    compared, zero = filter(None, test.node.inputs)
    others = [y for y in scaled.node.inputs if y and y.name != x.name]
    is_sign = compared.name == x.name and zero.values is not None and not zero.values.any()
    if is_sign and len(others) == 1 and others[0].values is not None and (abs(others[0].values) < 2.0**127).all():
        return others[0]
    return None


@rule(REAL, "convert_element_type")
def _convert(b: Builder, eqn: Eqn, x: Tensor) -> Tensor:
    return converted(b, x, eqn.outputs[0].dtype)


@rule(REAL, "bitcast_convert_type")
def _bitcast(b: Builder, eqn: Eqn, x: Tensor) -> Tensor:
    dtype = eqn.outputs[0].dtype
    if dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("a bitcast to another width")
    return mapped(b, lambda x: x.viewed(dtype), x)
