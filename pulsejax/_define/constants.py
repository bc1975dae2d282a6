"""Evaluate the values that do not depend on time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pulsejax._define.arrays import Array
from pulsejax._define.compute import compute
from pulsejax._ir.ops import Argument, Literal, Map
from pulsejax._ir.values import Value, ancestors


def evaluate_constants(
    roots: Sequence[Value],
    arguments: Sequence[Any],
    given: Mapping[Value, Array] | None = None,
    compute: Callable[..., Any] = compute,
) -> list[Any]:
    done = dict(given or {})
    for value in ancestors(roots, through=lambda value: value not in done):
        op = value.op
        if value in done:
            continue
        if isinstance(op, Map):
            done[value] = compute(op.node, value.sized(), value.dtype, [done[x] for x in value.operands])
        else:
            assert isinstance(op, (Argument, Literal))
            done[value] = op.array if isinstance(op, Literal) else arguments[op.position]
    return [done[root] for root in roots]
