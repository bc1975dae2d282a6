"""Reductions over all of time, from accumulators of constant size."""

from collections.abc import Sequence
from typing import Any

import jax

from pulsejax._define import extremes, totals
from pulsejax._errors import Reason
from pulsejax._index.coords import Shape, coordinates
from pulsejax._ir.monoids import Monoid, is_inexact
from pulsejax._ir.nodes import Best, Contract, Fold, Total
from pulsejax._ir.values import Value
from pulsejax._plan.maker import Maker
from pulsejax._trace.graph import Eqn


def running_total(b: Maker, node: Fold | Contract, operands: Sequence[Value], shape: Shape, dtype: Any) -> Value:
    """The recurrence in which `node` reduces one tile after another over time."""
    if is_inexact(operands[0].dtype) and not is_inexact(dtype):
        raise b.refusal(
            "this sum of floats over time is cut to an integer, at a point that XLA chooses.",
            Reason.NO_RULE,
            "Sum in floats, and convert the result with astype.",
        )
    monoid = node.monoid if isinstance(node, Fold) else Monoid.SUM
    kind, first = Total(monoid, node, tuple(x.axes[0] for x in operands)), operands[0]
    sizes = tuple(n for n in shape if isinstance(n, int))
    is_extreme = extremes.shares_ties(monoid, dtype)
    carry = extremes.carry_of(sizes, dtype) if is_extreme else totals.carry_of(monoid, sizes, dtype)
    return b.recur(kind, operands, first.shape[first.axes[0]], carry)


def accumulate(b: Maker, node: Fold | Contract, operands: Sequence[Value], shape: Shape, dtype: Any) -> Value:
    return b.final(running_total(b, node, operands, shape, dtype), shape, dtype)


def position_of_best(b: Maker, eqn: Eqn, x: Value) -> Value:
    (axis,), (out,) = x.axes, eqn.outputs
    positions = b.index(coordinates((x.shape[axis],))[0], (x.shape[axis],), out.dtype)
    carry = [jax.ShapeDtypeStruct(out.shape, dtype) for dtype in (x.dtype, out.dtype)]
    kind = Best(Monoid.MAX if eqn.name == "argmax" else Monoid.MIN, axis)
    return b.final(b.recur(kind, [x, positions], x.shape[axis], carry), out.shape, out.dtype, index=1)
