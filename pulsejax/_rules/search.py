"""Searching a regular grid along time, as `jnp.interp` does: the place follows from the query's position."""

import math

import numpy as np

from pulsejax._errors import Reason
from pulsejax._facts import floats, integers
from pulsejax._index.expr import Expr, Size, cells, clip, leaves
from pulsejax._ir.monoids import is_integral
from pulsejax._ir.nodes import traced
from pulsejax._ir.values import Ramp, Value
from pulsejax._plan.builder import Builder, Table
from pulsejax._rules.axes import per_frame
from pulsejax._trace.graph import Eqn
from pulsejax._trace.search import search_p

rule = Table()


@rule(search_p.name, "`jnp.searchsorted`, as in `jnp.interp`. Along time both sides must be regular grids.")
def _search(b: Builder, eqn: Eqn, table: Value, queries: Value) -> Value:
    if not table.axes:
        return per_frame(b, eqn, [table, queries], traced(eqn))[0]
    if (count := _count(b, table, queries, eqn.params["side"] == "right")) is None:
        raise b.refusal(
            "pulsejax cannot yet search along time, unless the table and the queries are both regular grids.",
            Reason.NO_RULE,
            "Build both from jnp.arange and fixed rates (the step of jnp.linspace depends on the length), or index\n"
            "at the position minus a clipped delay: x[jnp.maximum(t - jnp.clip(delay, 0, most), 0)].",
        )
    return b.computed(clip(count, 0, table.shape[0]), queries.shape)


def _ramp(b: Builder, x: Value) -> Ramp | None:
    if is_integral(x.dtype):
        return Ramp(integers.exact(x, b.scope), 1, np.zeros(len(b.scope.rungs)))
    return x.facts.ramp


def _count(b: Builder, table: Value, queries: Value, counts_ties: bool) -> Size | None:
    """The entries before each query, if the grid went on for ever both ways."""
    grid, query, (k,) = _ramp(b, table), _ramp(b, queries), table.coords
    if grid is None or query is None or cells(query.form):
        return None
    scale = math.lcm(grid.scale, query.scale)
    entry = grid.form * (scale // grid.scale)
    if not isinstance(entry, Expr) or len(entry.terms) != 1 or {entry.atom} != leaves(k):
        return None
    step, distance = entry.terms[0][1], query.form * (scale // query.scale) - entry.const
    margin, length = floats.margin_of(Ramp(distance, scale, grid.error + query.error), b.scope)
    if step < max(2 * margin - 1, 1) or not b.scope.relies_on(length, table.line, floats.ROUNDS):
        return None
    if margin == 0:
        return distance // step + 1 if counts_ties else -(-distance // step)
    # Rounding leaves one entry in doubt, so the user's own floats decide that one.
    doubtful = (distance + margin - 1) // step
    nearest = b.view(table, queries.shape, [clip(doubtful, 0, table.shape[0] - 1)])
    return doubtful + integers.exact(b.pointwise("le" if counts_ties else "lt", nearest, queries, dtype=bool), b.scope)
