"""Which operations each stream's delay is made of."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from pulsejax._explain.links import Link, Links, rate_of
from pulsejax._explain.reach import link_reach
from pulsejax._ir.values import Value
from pulsejax._plan.plan import Plan


class Rise(NamedTuple):
    """An operation that changes the delay, in units of T. A shift towards the past lowers it."""

    cause: Value
    added: Fraction
    total: Fraction


def delay_of(plan: Plan, stream: Value) -> Fraction:
    """In units of T."""
    return plan.delays.delay.get(stream, plan.delays.emitted.get(stream, 0)) / rate_of(stream)


def delay_paths(plan: Plan, links: Links) -> dict[Value, tuple[Rise, ...]]:
    """For each stream, the rises on the way from the input that it waits for longest. They add up to its delay."""
    paths: dict[Value, tuple[Rise, ...]] = {}
    for stream in (value for value in links if rate_of(value) > 0):
        sources = [link for link in links[stream] if link.source.axes]
        slowest = max(sources, key=lambda link: _wait(plan, stream, link), default=None)
        before = paths[slowest.source] if slowest else ()
        total = delay_of(plan, stream)
        added = total - (before[-1].total if before else 0)
        paths[stream] = (*before, Rise(slowest.cause if slowest else stream, added, total)) if added else before
    return paths


def _wait(plan: Plan, reader: Value, link: Link) -> tuple[float, Fraction]:
    """How late the link alone would make its reader, and then how late its source is."""
    stop, own = link_reach(plan, reader, link).stop, delay_of(plan, link.source)
    ahead = stop / float(rate_of(link.source)) - np.arange(1, len(stop) + 1) / float(rate_of(reader))
    return round(float(own + ahead.max()), 6), own
