"""The tiles that stand in for attention's square of scores."""

from typing import NamedTuple

from pulsejax._ir.nodes import Contract
from pulsejax._ir.ops import Reduce
from pulsejax._ir.steps import Span
from pulsejax._ir.values import Value, ancestors
from pulsejax._plan.plan import Plan
from pulsejax._plan.tiles import key_spans


class Attention(NamedTuple):
    """A reduction over keys, and the part of the scores that a step computes for it, in terms of the step's clock."""

    value: Value
    op: Reduce
    queries: Span
    keys: list[Span]

    @property
    def tile(self) -> str:
        queries = "1 query" if self.queries.size == 1 else f"{self.queries.size} queries"
        return f"{queries} by {' + '.join(str(span.size) for span in self.keys)} keys"


def scores_of(value: Value) -> list[Value]:
    """The bands that a value reduces over their keys."""
    return [need.value for need in value.op.needs if isinstance(value.op, Reduce) and len(need.value.axes) > 1]


def attentions(plan: Plan) -> list[Attention]:
    """One for each set of scores: a softmax's own maximum and sum are left out."""
    tick = plan.tick()
    reductions = [(x, x.op) for x in plan.delays.delay if isinstance(x.op, Reduce)]
    found, covered = [], set[Value]()
    for value, op in sorted(reductions, key=lambda pair: (not isinstance(pair[1].node, Contract), -pair[0].number)):
        bands = scores_of(value)
        if bands and (isinstance(op.node, Contract) or covered.isdisjoint(bands)):
            covered.update(ancestors(bands, through=lambda x: len(x.axes) > 1))
            queries = plan.delays.own_span(value, tick)
            found.append(Attention(value, op, queries, key_spans(value, (queries,), tick)))
    return sorted(found, key=lambda attention: attention.value.number)
