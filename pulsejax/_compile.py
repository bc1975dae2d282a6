"""The driver: from a traced graph to a verified plan, one pass after another."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from pulsejax._errors import PulsifyError, Reason
from pulsejax._ir.values import ancestors
from pulsejax._plan import pulses
from pulsejax._plan.builder import Builder
from pulsejax._plan.clock import find_clock
from pulsejax._plan.controls import find_controls
from pulsejax._plan.delays import find_delays
from pulsejax._plan.fills import check_fills
from pulsejax._plan.plan import Plan, Schedule
from pulsejax._plan.refused_gradients import find_refused_gradients
from pulsejax._plan.rows import check_rows
from pulsejax._plan.storage import find_aliases, find_sizes
from pulsejax._plan.uncomputed import check_uncomputed
from pulsejax._plan.verify import verify
from pulsejax._rules import rules
from pulsejax._trace.domain import Domain, Limit
from pulsejax._trace.graph import Graph

_INT32 = Limit("The function counts positions, which are int32.", None, "Close the stream and start another.")


def make_plan(graph: Graph, domain: Domain, weights: Sequence[Any], pulse: int, unit: int, may_cache: bool) -> Plan:
    """The graph's inputs are the `weights` and then the streams. The first has `unit` frames for each unit of T.

    A weight that is None is a control: each stream has its own value, so the plan may not look at it.

    What is refused as it is written is tried again: trusting facts that limit its length, and then with its sums over
    the whole past as recurrences. The refusal is that of the last attempt, which got furthest.
    """
    _check_dtypes(graph)
    trusting = factoring = False
    while True:
        b = Builder(graph, domain, weights, rules(), trusting)
        b.factoring = factoring
        try:
            return _passes(b, graph, weights, pulse, unit, may_cache)
        except PulsifyError as refusal:
            if refusal.reason is Reason.PULSE:
                raise
            if b.scope.went_without and not trusting:
                trusting = True
            elif b.could_factor and not factoring:
                trusting, factoring = False, True
            else:
                raise


def _check_dtypes(graph: Graph) -> None:
    for eqn in graph.walk():
        if any(jax.dtypes.canonicalize_dtype(v.dtype, allow_extended_dtype=True) != v.dtype for v in eqn.outputs):
            advice = "Call bind under jax.enable_x64(True), instead of turning it on inside the function."
            raise PulsifyError("this has 64 bits, and JAX is set to 32.", Reason.TRACE, [eqn.line], advice)


def _passes(b: Builder, graph: Graph, weights: Sequence[Any], pulse: int, unit: int, may_cache: bool) -> Plan:
    inputs, outputs = b.arguments[len(weights) :], b.translate(graph, b.arguments)
    check_uncomputed(b, outputs)
    checks = [*check_rows(b, outputs), *check_fills(b, outputs)]
    checks += [b.checks[x] for x in ancestors(outputs) if x in b.checks]
    roots = [*outputs, *(check.value for check in checks)]
    values, longest, limit = ancestors([*roots, *inputs]), b.scope.longest, b.scope.limit

    pulses.check_outputs(outputs)
    multiple = pulses.pulse_multiple(values, outputs, pulse, unit)
    delays = find_delays(values, roots, pulse, b.domain)
    schedule = Schedule(inputs, outputs, checks, values, delays, int(longest) if may_cache else None, frozenset())
    listings = {tick: schedule.everything(tick) for tick in schedule.ticks}
    if aliases := find_aliases(find_sizes(listings.values())):
        schedule = dataclasses.replace(schedule, aliases=aliases)
        listings = {tick: schedule.everything(tick) for tick in schedule.ticks}
    sizes = find_sizes(listings.values())
    clock = find_clock(listings.items(), pulse, b.domain.modulus, longest)
    if not clock.repeats and clock.horizon * pulse < longest:
        longest, limit = clock.horizon * pulse, _INT32
    plan = Plan(
        inputs,
        outputs,
        checks,
        values,
        delays,
        schedule.capacity,
        aliases,
        sizes,
        clock,
        longest,
        limit,
        multiple,
        b.pinned,
        find_controls([x for x, given in zip(b.arguments, weights, strict=False) if given is None], values, roots),
        find_refused_gradients(b.values, values),
    )
    verify(plan)
    return plan
