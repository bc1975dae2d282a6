"""A finite mask fill leaves a key out only while no score can outweigh it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_pushes_equal
from layers import dense, normal, positions, state_elements, windowed

from pulsejax import Flag, PulsifyError, pulsify

X = normal(60, 4)


def added(bias=lambda lag: 0.0, weights=jax.nn.softmax):
    def fn(x):
        lag = jnp.subtract(*positions(x))
        scores = dense(x, seed=1) @ dense(x, seed=2).T / 2 + bias(lag)
        return weights(scores + (1.0 - ((lag >= 0) & (lag < 6))) * -1e4) @ dense(x, seed=3)

    return fn


@pytest.mark.parametrize("weights", [jax.nn.softmax, jax.nn.sigmoid])
def test_ordinary_scores_pass_and_a_huge_key_raises_for_queries_long_past(weights):
    model = assert_pushes_equal(added(weights=weights), 8 * X, tolerance=1e-3)
    assert (model.max_length, state_elements(model)) == (None, 2 * 5 * 4 + 2)  # a cache, and two norms
    loud = np.where(np.arange(60)[:, None] == 50, 1e4 * X, X)
    stream = model.stream()
    stream.push(loud[:48])
    with pytest.raises(PulsifyError, match=r"(?s)outweigh.*test_fills\.py.*-jnp\.inf"):
        stream.push(loud[48:])
    assert model.step(model.init(), loud)[0].flags & Flag.FILL_OUTWEIGHED


def test_a_bias_that_grows_towards_masked_keys_raises_in_time():
    stream = pulsify(added(lambda lag: -8.0 * lag), 4).bind(X).stream()
    stream.push(np.tile(X, (4, 1)))
    with pytest.raises(PulsifyError, match="outweigh"):
        stream.push(np.tile(X, (16, 1)))  # offline, the first query sees key 1,250


def test_a_bias_that_falls_away_never_raises():
    table = jnp.asarray(normal(7))
    model = pulsify(added(lambda lag: table[jnp.clip(lag, -3, 3) + 3] - 8.0 * abs(lag)), 4).bind(X)
    assert model.step(model.init()._replace(clock=jnp.int32(2**28)), X)[0].flags == 0


def test_scores_with_no_bound_are_refused():
    with pytest.raises(PulsifyError, match=r"(?s)nothing bounds.*-jnp\.inf"):
        pulsify(added(lambda lag: jnp.tan(lag / 3)), 4).bind(X)


def test_a_selected_fill_needs_no_bound():
    model = assert_pushes_equal(lambda x: windowed(x, fill=-1e4), 10 * X, tolerance=1e-3)
    assert state_elements(model) == 2 * 5 * 4
