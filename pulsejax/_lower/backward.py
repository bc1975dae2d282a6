"""What a `custom_vjp`'s backward pass does with its cotangent, read from its graph. Each test may say no in vain."""

import numpy as np

from pulsejax._ir.monoids import is_inexact
from pulsejax._trace.graph import Eqn, Graph, Var

_SUMS = frozenset(
    """add add_any broadcast_in_dim complex concatenate conj convert_element_type copy cumsum dynamic_slice
    dynamic_update_slice fft gather imag neg pad real reduce_sum reshape rev scatter-add select_n slice split squeeze
    stack sub transpose""".split()
)
_PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated"})
_ZERO_AT_ZERO = frozenset({"abs", "ceil", "floor", "reduce_precision", "round", "sign", "sin", "square", "tanh"})


def vanishing(graph: Graph, cotangents: list[Var], linearly: bool) -> list[bool]:
    """For each result, whether it is zero where the cotangents are; or, if `linearly`, linear in them."""
    reached, zero = set(cotangents), set(cotangents)
    for eqn in graph.eqns:
        if _keeps_zero(eqn, zero, reached, linearly):
            zero.update(eqn.outputs)
        if not reached.isdisjoint(eqn.inputs):
            reached.update(eqn.outputs)
    return [v in zero or _number(v) == 0 for v in graph.outputs]


def _keeps_zero(eqn: Eqn, zero: set[Var], reached: set[Var], linearly: bool) -> bool:
    zeros = [v in zero or _number(v) == 0 for v in eqn.inputs]
    others = [v for v, is_zero in zip(eqn.inputs, zeros, strict=True) if not is_zero]
    if not any(zeros) or not all(is_inexact(v.dtype) for v in eqn.outputs):
        return False
    if (linearly or eqn.name == "div") and not reached.isdisjoint(others):
        return False
    if eqn.name in _SUMS:
        return not any(is_inexact(v.dtype) for v in others)
    if eqn.name in _PRODUCTS:
        return not linearly or sum(v in reached for v in eqn.inputs) < 2
    if eqn.name == "div":
        return zeros == [True, False]
    if linearly:
        return False
    numbers = [0 if is_zero else _number(v) for v, is_zero in zip(eqn.inputs, zeros, strict=True)]
    if eqn.name in ("max", "min", "clamp"):
        return not np.isnan(numbers).any() and sorted(numbers)[0 if eqn.name == "min" else 1] == 0
    return eqn.name in _ZERO_AT_ZERO


def _number(v: Var) -> float:
    """What every element is, or NaN."""
    while v.eqn is not None and v.eqn.name in ("broadcast_in_dim", "convert_element_type"):
        v = v.eqn.inputs[0]
    if isinstance(v.constant, (np.ndarray, np.generic)) and v.constant.size == 1 and v.constant.dtype.kind != "c":
        return float(v.constant.item())
    return np.nan
