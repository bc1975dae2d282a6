"""Calls, branches and loops that hold a graph. One that works frame by frame is kept whole; others are opened."""

from collections.abc import Sequence

from pulsejax import _compat
from pulsejax._errors import Reason
from pulsejax._facts import integers, masks
from pulsejax._index.coords import at, time_axes
from pulsejax._index.expr import Expr, both, either
from pulsejax._index.solve import possible
from pulsejax._ir.monoids import is_inexact
from pulsejax._ir.nodes import Call, Derivative
from pulsejax._ir.ops import Map
from pulsejax._ir.values import Value, aligned
from pulsejax._plan.builder import Builder, Table
from pulsejax._plan.locality import works_per_element, works_per_frame
from pulsejax._rules import movement, pointwise
from pulsejax._rules.axes import per_frame
from pulsejax._rules.recurrent import scan_over_time
from pulsejax._trace.graph import Eqn
from pulsejax._trace.run import inner_graphs, is_hazardous, scan_parts

rule = Table()


def _kept_whole(b: Builder, eqn: Eqn, operands: Sequence[Value]) -> list[Value] | None:
    """The equation on a tile, as it stands, if all that it holds works frame by frame."""
    shapes = [v.shape for v in (*eqn.inputs, *eqn.outputs)]
    sizes = {tuple(n for n in shape if isinstance(n, Expr)) for shape in shapes}
    if len(sizes - {()}) != 1 or len(size := max(sizes, key=len)) != 1:
        return None
    if not all(size[0] in v.shape for v in eqn.outputs):
        return None
    if not all(works_per_frame(graph, size[0], b.domain, b.rules) for graph in inner_graphs(eqn)):
        return None
    return per_frame(b, eqn, [*operands, *b.guards(eqn)], Call(eqn))


@rule(
    "scan",
    "Streams over time, forwards. Over layers or within a frame it streams if its body does.",
    knows="jaxpr length linear num_carry num_consts reverse unroll _split_transpose",
)
def _scan(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    if not isinstance(length := eqn.params["length"], int):
        return scan_over_time(b, eqn, operands)
    if (results := _kept_whole(b, eqn, operands)) is not None:
        return results
    consts, carry, xs = scan_parts(eqn, operands)
    rows = {}
    for k in reversed(range(length)) if eqn.params["reverse"] else range(length):
        results = b.translate(eqn.params["jaxpr"], [*consts, *carry, *(movement.item(b, x, 0, k) for x in xs)])
        carry, rows[k] = results[: len(carry)], results[len(carry) :]
    return carry + [movement.stack(b, column, 0) for column in zip(*map(rows.get, range(length)), strict=True)]


@rule(
    "cond",
    "Streams if every branch does. The delay is that of the slowest branch, whichever is taken.",
    knows="branches branches_platforms",
)
def _cond(b: Builder, eqn: Eqn, which: Value, *operands: Value) -> list[Value]:
    branches = eqn.params["branches"]
    if isinstance(known := integers.exact(which, b.scope), int):
        return b.translate(branches[known], operands)
    if (results := _kept_whole(b, eqn, [which, *operands])) is not None:
        return results

    def entering(k: int, x: Value) -> Value:
        """A branch that is not taken must add nothing to the gradient, not even NaN."""
        if not is_inexact(x.dtype):
            return x
        gated = b.pointwise(Derivative(k), x, which)
        gated.facts = x.facts
        return gated

    outer, rows = b.taken, []
    for k, graph in enumerate(branches):
        if is_hazardous(eqn):
            taken = b.pointwise("eq", which, b.scalar(k, which.dtype), dtype=bool)
            b.taken = taken if outer is None else b.pointwise("and", outer, taken)
        first, entered = len(b.values), [entering(k, x) for x in operands]
        own = set(b.values[first:])
        rows.append(b.translate(graph, entered))
        for x in b.values[first:] if not which.late else ():
            if not own.isdisjoint(x.operands):  # other values may be shared with code outside the branch
                own.add(x)
                b.branches.setdefault(x, []).append((which, k))
    b.taken = outer
    return [pointwise.select(b, which, cases) for cases in zip(*rows, strict=True)]


@rule(
    "while",
    "Streams if it works frame by frame, as under vmap. Over time, write it as a scan.",
    knows="body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
)
def _while(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    if (results := _kept_whole(b, eqn, operands)) is not None:
        return results
    raise b.refusal(
        "a while loop that mixes frames may reach any of them.",
        Reason.NO_RULE,
        "Use lax.scan over time, or a loop with a fixed number of rounds.",
    )


def _without_gradient(b: Builder, eqn: Eqn, operands: Sequence[Value]) -> list[Value]:
    return [pointwise.through(b, Derivative(line=eqn.line), x) if is_inexact(x.dtype) else x for x in operands]


@rule(
    "custom_jvp_call custom_vjp_call",
    "Streams. The derivative is kept if the call works frame by frame; if it crosses time, its gradient is refused.",
)
def _custom_derivative(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    if (results := _kept_whole(b, eqn, operands)) is not None:
        return results
    body, (out, *others) = eqn.params["call_jaxpr"], eqn.outputs
    on_a_band = len(time_axes(out.shape)) > 1 and not others and not is_hazardous(eqn)
    if on_a_band and all(len(x.shape) in (0, len(out.shape)) for x in operands):
        if works_per_element(body, b.domain, b.rules):
            (opened,) = b.translate(body, operands)
            if _masks_by_itself(b, opened, operands):
                operands = tuple(_without_gradient(b, eqn, operands))
            call = b.add(Map(tuple(aligned(x, out.shape) for x in operands), Call(eqn)), out.shape, out.dtype)
            call.facts, b.opened[call] = opened.facts, opened
            return [call]
    if _compat.is_softmax(eqn.original.params["call_jaxpr"]):  # its derivative is the one that autodiff finds
        return b.translate(body, operands)
    return b.translate(body, _without_gradient(b, eqn, operands))


def _masks_by_itself(b: Builder, y: Value, operands: Sequence[Value]) -> bool:
    """Whether `y` is constant where an operand is not. No tile holds those scores, but they may have a derivative."""
    constant = both(b.given(y.shape), either(*(case.when for case in masks.cases_of(y.facts) if not case.excluded)))
    for x in operands:
        cases = [case for case in masks.cases_of(x.facts) if case.exact or case.number == 0]
        flat = at(either(*(case.when for case in cases)), x.shape, aligned(x, y.shape).where)
        if is_inexact(x.dtype) and possible(constant, 1 - flat):
            return True
    return False


@rule("custom_linear_solve", "Streams with one system per frame.", knows="const_lengths jaxprs")
def _linear_solve(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    if (results := _kept_whole(b, eqn, operands)) is not None:
        return results
    lengths, gated = eqn.params["const_lengths"], _without_gradient(b, eqn, operands)
    solve = gated[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return b.translate(eqn.params["jaxprs"].solve, [*solve, *gated[sum(lengths) :]])
