"""The check that an imported model's integers fit in 32 bits: proved if it can be, and otherwise watched."""

from pulsejax._facts import integers
from pulsejax._frontends.imported import lacks_64_bits
from pulsejax._frontends.wide_integers import fits_p
from pulsejax._index.expr import INF
from pulsejax._ir.steps import Check, Flag
from pulsejax._ir.values import Value
from pulsejax._plan.builder import Builder, Table
from pulsejax._trace.graph import Eqn

rule = Table()


@rule(fits_p.name, "An imported model's integer arithmetic. Streams, and raises where it needs 64 bits.", symbolic=True)
def _fits(b: Builder, eqn: Eqn, y: Value, *operands: Value) -> Value:
    lo, hi = integers.dtype_bounds(y.dtype)
    # An integer of which nothing is known may reach the dtype's upper end.
    if b.scope.stays_within(integers.exact(y, b.scope), y.shape, (lo, hi - 1)) == INF:
        return y
    if len(y.axes) > 1:
        raise lacks_64_bits("a matrix of integers over time, which nothing bounds,", eqn.line)
    (overflows,) = b.translate(eqn.params["overflows"], operands)
    watched = b.pointwise("max", y, b.scalar(lo, y.dtype))  # it has no facts, so whatever uses it reads it
    b.checks[watched] = Check(overflows, Flag.NEEDS_64_BITS)
    return watched
