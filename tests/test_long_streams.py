"""No counter wraps. Only a model that reads absolute positions has a limit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import attend, attentive, conv, normal, positions, rnn

import pulsejax
from pulsejax import Flag, pulsify

X = normal(240, 4)


def periodic(x):
    i, j = positions(x)
    h = rnn(conv(jnp.pad(x, ((2, 2), (0, 0)), mode="reflect"), 5, (0, 0))) * (i % 3 - 1)
    return attend(h, (j // 5 == i // 5) | (j == 0))


def finish(model, state):
    state, ys = jax.lax.scan(model.step, state, X[120:].reshape(-1, 4, 4))
    state, tail = model.end(state, X[:4], length=3, return_state=True)
    assert state.flags == 0
    return state, np.concatenate([*ys, tail])


@pytest.mark.parametrize("fn", [attentive, periodic])
def test_a_late_clock_gives_the_same_frames(fn):
    model = pulsify(fn, 4).bind(X)
    assert model.max_length is None
    state, _ = model.step(model.init(), X[:120])
    horizon = model._planned.plan.clock.horizon
    assert 2**30 < 4 * horizon < 2**31
    expected = finish(model, state)[1]
    for pulses in (2**24 // 4, horizon):
        last, found = finish(model, state._replace(clock=jnp.int32((pulses - 1) // 15 * 15)))
        assert 0 < last.clock <= horizon
        np.testing.assert_array_equal(found, expected)


def test_absolute_positions_are_exact_up_to_a_limit_that_is_enforced():
    model = pulsify(lambda x: x + jnp.arange(len(x)), 4).bind(np.zeros(4, int))
    assert 2**30 < model.max_length < 2**31
    for start in (2**24, model.max_length - 4):
        state, y = model.step(model.init()._replace(clock=jnp.int32(start // 4)), np.zeros(4, int))
        assert (y.tolist(), state.flags) == (list(range(start, start + 4)), 0)
    for _ in range(2):
        state, _ = model.step(state, np.zeros(4, int))
        assert (state.flags, state.clock) == (Flag.TOO_LONG, model.max_length // 4 + 1)


def test_a_live_stream_counts_past_32_bits():
    stream = pulsify(lambda x: pulsejax.nonzero(x[1:] > x[:-1]), 4).bind(X[:, 0]).stream()
    stream.push(np.zeros(8))
    stream._ledger.stepped = 2**31 - 4
    hits = [stream.push(np.float32([0, 0, 0, 1, 0, 0, 0, 0, 1])), stream.close()]
    assert np.concatenate(hits).tolist() == [[2**31 - 2], [2**31 + 3]]
