"""Bounds on a float, by interval arithmetic over the operations that make it."""

import itertools
import math
from typing import Any

import numpy as np

from pulsejax._facts import masks
from pulsejax._index.expr import INF, bounds
from pulsejax._ir.monoids import is_float
from pulsejax._ir.ops import View, primitive_of
from pulsejax._ir.values import Value

RANGES = {"logistic": (0.0, 1.0), **dict.fromkeys(("tanh", "sin", "cos", "sign", "erf"), (-1.0, 1.0))}
_MONOTONIC: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": lambda x: np.array([np.floor(x), np.ceil(x)]),
    "clamp": lambda lo, x, hi: np.clip(x, lo, hi),
    "convert_element_type": lambda x: x,
}
_DEPTH = 12


def float_bounds(value: Value, depth: int = _DEPTH) -> tuple[float, float]:
    """Of the elements that are not NaN, as in `clip(delay, 0, 8)` or `8 * sigmoid(x)`."""
    if (number := masks.uniform(value)) is not None:
        return number, number
    if value.facts.integer is not None:
        return bounds(value.facts.integer)
    op, primitive = value.op, primitive_of(value)
    name = primitive.name if primitive else ""
    if not is_float(value.dtype) or depth == 0 or not op.needs:
        return -INF, INF
    if name in RANGES:
        return RANGES[name]
    if not (op.moves or name in _MONOTONIC or name == "abs"):
        return -INF, INF
    ranges = [float_bounds(x, depth - 1) for x in value.operands]
    if op.moves:
        ranges += [(0, 0)] if isinstance(op, View) and op.zeroed else []
        return min(lo for lo, _ in ranges), max(hi for _, hi in ranges)
    if name == "abs":
        return 0, max(map(abs, ranges[0]))
    if name == "div" and ranges[1][0] <= 0 <= ranges[1][1]:
        return -INF, INF
    with np.errstate(all="ignore"):
        corners = np.array([_MONOTONIC[name](*map(float, corner)) for corner in itertools.product(*ranges)])
        corners = np.where(np.isinf(corners), corners, corners.astype(value.dtype).astype(float))
    if np.isnan(corners).any():
        return -INF, INF
    lo, hi = float(corners.min()), float(corners.max())
    slack = 1e-6 if math.isfinite(hi - lo) and name in ("add", "sub", "mul", "div") else 0  # XLA may fuse or reorder
    return (lo - abs(lo) * slack, hi + abs(hi) * slack) if slack else (lo, hi)
