"""Each of the verifier's checks fails on a planted mistake, and a plan holds data only."""

import dataclasses
import functools
import types

import jax.numpy as jnp
import pytest
from layers import attentive, conv, normal, recurrent, windowed

from pulsejax import PulsifyError, Reason, _compile, pulsify
from pulsejax._ir import nodes, ops
from pulsejax._ir.steps import Span
from pulsejax._plan import delays, tiles

X = normal(24, 4)


def refused_as_a_bug(fn, problem):
    with pytest.raises(PulsifyError, match=problem) as caught:
        pulsify(fn, 4).bind(X)
    assert caught.value.reason is Reason.BUG
    assert "a bug in pulsejax" in str(caught.value)


def plant(monkeypatch, owner, name, spoil):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: spoil(right(*args)))


@pytest.mark.parametrize(
    "fn", [windowed, lambda x: x[3:] + x[:-3], lambda x: jnp.zeros((2 * len(x), 4)).at[::2].max(x)]
)
def test_a_tile_that_misses_a_frame(monkeypatch, fn):
    plant(monkeypatch, tiles, "cover", lambda spans: [Span(start + 1, size) for start, size in spans])
    refused_as_a_bug(fn, "does not read the frames that it needs")


def test_a_history_that_is_too_short(monkeypatch):
    plant(monkeypatch, _compile, "find_sizes", lambda sizes: {kept: size - 1 for kept, size in sizes.items()})
    refused_as_a_bug(conv, "more of a history than is kept")


def test_a_history_that_is_too_short_for_a_wide_step_only(monkeypatch):
    model = pulsify(windowed, 4).bind(X)
    plant(monkeypatch, tiles, "cover", lambda spans: [Span(start - 1, size + 1) for start, size in spans])
    with pytest.raises(PulsifyError, match="a step of 3 pulses reads more of a history"):
        model.step(model.init(), X[:12])


def test_a_delay_that_is_too_small(monkeypatch):
    plant(monkeypatch, delays._Search, "least_delay", lambda delay: min(delay, 0))
    refused_as_a_bug(conv, "before what it needs is known")


def test_a_use_of_the_length_that_the_delays_miss(monkeypatch):
    plant(monkeypatch, delays.Delays, "obstacles", lambda found: [x for x in found if not x.on_length])
    refused_as_a_bug(lambda x: x / len(x), "from the length before the end")


def test_an_index_whose_needs_leave_out_the_length(monkeypatch):
    monkeypatch.setattr(ops, "mentions", lambda e, variable: False)
    refused_as_a_bug(
        lambda x: jnp.zeros((2 * len(x), 4)).at[2 * jnp.arange(len(x)), len(x) % 4].set(x[:, 0]), "needs do not show"
    )


def test_a_clock_that_counts_too_far(monkeypatch):
    plant(monkeypatch, _compile, "find_clock", lambda clock: clock._replace(horizon=2**30))
    refused_as_a_bug(conv, "overflow int32")


def test_operations_and_nodes_hold_no_functions():
    def functions(item):
        if isinstance(item, (types.FunctionType, types.MethodType, functools.partial)):
            return 1
        if isinstance(item, (ops.Op, nodes.Node, nodes.Accumulator)):
            return sum(functions(getattr(item, field.name)) for field in dataclasses.fields(item))
        return sum(map(functions, item)) if isinstance(item, tuple) else 0

    assert functions(nodes.made("add", combine=lambda: 0)) == 1
    plan = pulsify(lambda x: recurrent(attentive(x)), 4).bind(X)._planned.plan
    found = [x.op for x in plan.values] + [tile.node for tick in plan.ticks for tile in plan.step(tick).tiles.values()]
    assert sum(map(functions, found)) == 0
    assert {type(item).__module__ for item in found} == {ops.__name__, nodes.__name__}
