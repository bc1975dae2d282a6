"""Count the FLOPs of a function's matrix products and convolutions. Other work is taken to be free."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params


def count(fn: Callable[..., Any], *args: Any) -> int:
    return _total(jax.make_jaxpr(fn)(*args).jaxpr)


def per_pulse(fn: Callable[..., Any], weights: Any, example: Callable[[int], Any], pulse: int, after: int) -> int:
    """What one more pulse adds to the offline work, `after` the pulses that see the start."""
    return count(fn, weights, example((after + 1) * pulse)) - count(fn, weights, example(after * pulse))


def _total(jaxpr: Jaxpr) -> int:
    return sum(_equation(equation) for equation in jaxpr.eqns)


def _equation(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(var.aval, "shape", ()) for var in (*equation.invars, *equation.outvars)]
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        return 2 * math.prod(shapes[2]) * math.prod(shapes[0][axis] for axis in summed)
    if name == "conv_general_dilated":
        return _convolution(params, shapes)
    return (params["length"] if name == "scan" else 1) * sum(map(_total, jaxprs_in_params(params)))


def _convolution(params: dict[str, Any], shapes: list[tuple[int, ...]]) -> int:
    """Taps that meet padding, or the gaps of a transposed convolution, need no work."""
    x, kernel, y = (np.take(shape, axes) for shape, axes in zip(shapes, params["dimension_numbers"], strict=True))
    total = 2 * y[0] * y[1] * kernel[1]
    for k, (stride, gap) in enumerate(zip(params["window_strides"], params["lhs_dilation"], strict=True)):
        taps = np.arange(kernel[k + 2]) * params["rhs_dilation"][k] - params["padding"][k][0]
        read = stride * np.arange(y[k + 2])[:, None] + taps
        total *= np.count_nonzero((read >= 0) & (read % gap == 0) & (read // gap < x[k + 2]))
    return int(total)
