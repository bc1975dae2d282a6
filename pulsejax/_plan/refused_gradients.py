"""A custom derivative may flow through an operand that its function never reads, as a solve's does through its matrix.

No step computes that operand, so no step can refuse its gradient. The arguments that it is made from do instead.
"""

from collections.abc import Sequence

from pulsejax._errors import Line
from pulsejax._ir.monoids import is_inexact
from pulsejax._ir.nodes import Derivative
from pulsejax._ir.ops import Argument, Literal, Map, is_made_by
from pulsejax._ir.values import Value, ancestors


def find_refused_gradients(made: Sequence[Value], planned: Sequence[Value]) -> dict[Value, Line | None]:
    found: dict[Value, Line | None] = {}
    for x in sorted(set(made) - set(planned), key=lambda x: x.number):
        if isinstance(x.op, Map) and isinstance(node := x.op.node, Derivative) and node.branch is None:
            sources = ancestors([x], through=_passes_gradients)
            found |= {source: node.line for source in sources if isinstance(source.op, (Argument, Literal))}
    return found


def _passes_gradients(x: Value) -> bool:
    return (x.dtype is None or is_inexact(x.dtype)) and not is_made_by(x, "stop_gradient")
