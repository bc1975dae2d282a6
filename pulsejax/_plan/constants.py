"""Evaluate the values that do not depend on time."""

from collections.abc import Mapping, Sequence
from typing import Any

from pulsejax._plan.ops import Argument, Literal, Map
from pulsejax._plan.values import Value, ancestors


def evaluate_constants(
    roots: Sequence[Value], arguments: Sequence[Any], given: Mapping[Value, Any] | None = None
) -> list[Any]:
    done = dict(given or {})
    for value in ancestors(roots, through=lambda value: value not in done):
        op = value.op
        if value in done:
            continue
        if isinstance(op, Map):
            done[value] = op.apply(value.shape, *(done[need.value] for need in op.needs))
        else:
            assert isinstance(op, (Argument, Literal))
            done[value] = op.array if isinstance(op, Literal) else arguments[op.position]
    return [done[root] for root in roots]
