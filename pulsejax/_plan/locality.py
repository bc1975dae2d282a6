"""Whether a graph may be run, as it stands, on a tile in place of the whole sequence."""

from pulsejax._errors import PulsifyError
from pulsejax._frontends.wide_integers import fits_p
from pulsejax._index.coords import time_axes
from pulsejax._index.describe import Pattern
from pulsejax._index.expr import Expr, Size
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.nodes import Call, Contract, Fold, Total
from pulsejax._ir.ops import Argument, Final, Index, Map, Recurrence, is_made_by
from pulsejax._ir.values import Value, ancestors
from pulsejax._plan.builder import Builder, Rules
from pulsejax._trace.domain import Domain
from pulsejax._trace.graph import Graph


def works_per_frame(graph: Graph, size: Size, domain: Domain, rules: Rules, sums: bool = False) -> bool:
    """Whether each frame of the results depends on that frame alone. With `sums`, totals over time may result too."""
    if any(n is not size for eqn in graph.walk() for v in eqn.outputs for n in v.shape if isinstance(n, Expr)):
        return False
    values = _translated(graph, domain, rules)
    return values is not None and all(
        (len(x.axes) < 2 and _is_local(x)) or (sums and _is_summed(x)) for x in values if x.timed
    )


def works_per_element(graph: Graph, domain: Domain, rules: Rules) -> bool:
    """The same for a band: every result that has a time axis has all of them, in one order."""
    shapes = {v.shape for eqn in graph.walk() for v in eqn.outputs if time_axes(v.shape)}
    values = _translated(graph, domain, rules) if len(shapes) <= 1 else None
    return values is not None and all(_is_local(x) and not is_made_by(x, "transpose") for x in values if x.timed)


def _translated(graph: Graph, domain: Domain, rules: Rules) -> list[Value] | None:
    """None if the graph is refused, or counts positions: a tile would count from its own start."""
    if any(eqn.primitive is fits_p and eqn.varies for eqn in graph.walk()):
        return None  # opened, its check is a flag
    if any(eqn.name == "iota" and eqn.params["dimension"] in time_axes(eqn.outputs[0].shape) for eqn in graph.walk()):
        return None
    patterns = [v.constant for v in graph.constants() if isinstance(v.constant, Pattern)]
    if any(isinstance(e, Expr) for pattern in patterns for e in (pattern.formula, pattern.divisor)):
        return None
    b = Builder(graph, domain, [None] * len(graph.inputs), rules)
    try:
        return ancestors(b.translate(graph, b.arguments))
    except PulsifyError:
        return None


def _is_local(x: Value) -> bool:
    op = x.op
    return not x.late and (isinstance(op, (Map, Argument)) or (isinstance(op, Index) and isinstance(op.formula, int)))


def _is_summed(x: Value) -> bool:
    """Whether it is linear in plain sums over time, so that the sum of its tiles is the whole."""
    op = x.op
    if isinstance(op, Recurrence):
        return isinstance(op.accumulator, Total) and op.accumulator.monoid is Monoid.SUM
    if isinstance(op, Final):
        return True
    if not (x.late and isinstance(op, Map)) or x.axes or isinstance(op.node, Call):
        return False
    late = [operand.late for operand in x.operands]
    is_sum = isinstance(op.node, Fold) and op.node.monoid is Monoid.SUM
    if is_sum or is_made_by(x, "add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type"):
        return all(late)
    if isinstance(op.node, Contract) or is_made_by(x, "mul", "dot_general"):
        return sum(late) == 1
    return op.moves or (is_made_by(x, "div") and late == [True, False])
