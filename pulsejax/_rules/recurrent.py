"""Scans and cumulative operations along time."""

from collections.abc import Sequence

import jax

from pulsejax._define import totals
from pulsejax._define.recurrences import as_stored
from pulsejax._errors import Reason
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.nodes import Running, Scan
from pulsejax._ir.values import Value
from pulsejax._plan.builder import Builder, Table
from pulsejax._plan.maker import is_positive_zero
from pulsejax._rules import separable
from pulsejax._rules.axes import off_time
from pulsejax._trace.graph import Eqn, follows_from, subgraph
from pulsejax._trace.run import backward_passes, scan_parts

rule = Table()

_CUMULATIVE = {
    "cumsum": Monoid.SUM,
    "cumprod": Monoid.PRODUCT,
    "cummax": Monoid.MAX,
    "cummin": Monoid.MIN,
    "cumlogsumexp": Monoid.LOGSUMEXP,
}


def _check_forward(b: Builder, eqn: Eqn) -> None:
    if eqn.params["reverse"]:
        raise b.refusal(
            f"{eqn.name} runs backwards in time, so the first frame depends on the last.",
            Reason.FUTURE,
            "Run it forwards, or backwards within fixed chunks (reshape time into [chunks, frames] first).",
        )


@rule(" ".join(_CUMULATIVE), "Streams. Reversed along time it needs the whole future.", knows="axis reverse")
def _cumulative(b: Builder, eqn: Eqn, x: Value) -> list[Value]:
    axis, monoid = eqn.params["axis"], _CUMULATIVE[eqn.name]
    if axis not in x.axes:
        return off_time(b, eqn, [x], [], "")
    _check_forward(b, eqn)
    if len(x.axes) > 1:
        refusal = b.refusal(f"{eqn.name} over attention scores.", Reason.NO_RULE, "Apply it to each sequence first.")
        return [separable.segments(b, monoid, x, axis, refusal)]
    carry = totals.carry_of(monoid, x.sized(1), x.dtype)
    return b.results(b.recur(Running(monoid, axis), [x], x.shape[axis], carry), eqn.outputs)


def scan_over_time(b: Builder, eqn: Eqn, operands: Sequence[Value]) -> list[Value]:
    _check_forward(b, eqn)
    if eqn.params["jaxpr"].varies:
        raise b.refusal(
            "pulsejax cannot yet stream a scan over time whose body holds a whole sequence, or uses its length.",
            Reason.NO_RULE,
            "Pass the sequence as the scan's xs and return frames as its ys, instead of indexing or updating it.",
        )
    body, (consts, first, xs) = eqn.params["jaxpr"], scan_parts(eqn, operands)
    # What the body computes from its constants alone, such as joining kernels, is done once.
    const_vars = body.inputs[: len(consts)]
    # A backward pass need not be linear, so it must still see each frame's cotangent.
    fixed = follows_from(const_vars, [e for e in body.eqns if not backward_passes(e)])
    used = {*body.outputs, *(v for e in body.eqns if e not in fixed for v in e.inputs)}
    kept = [v for v in (*const_vars, *(v for e in fixed for v in e.outputs)) if v in used]
    consts = b.translate(subgraph(const_vars, fixed, kept), consts)
    body = subgraph([*kept, *body.inputs[len(const_vars) :]], [e for e in body.eqns if e not in fixed], body.outputs)
    kind = Scan(body, len(consts), len(first), all(map(is_positive_zero, first)))
    carry = jax.eval_shape(as_stored, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in first])
    running = b.recur(kind, [*consts, *first, *xs, *b.guards(eqn)], eqn.params["length"], carry)
    lasts = [b.final(running, x.shape, x.dtype, k, [x]) for k, x in enumerate(first)]
    return lasts + b.results(running, eqn.outputs[len(first) :])
