"""The stand-in for `lax.associative_scan` combines what JAX's tree does, in the same order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from layers import normal, run

from pulsejax import PulsifyError, pulsify
from pulsejax._trace import prefixes
from pulsejax.testing import assert_streams


def scramble(a, b):
    """Exact, and neither associative nor commutative: any other tree gives other numbers."""
    return 3 * a + (b ^ (a >> 3)) * 5


def recurrence(gain, x):
    def fn(p, q):
        return p[0] * q[0], gain * q[0] * p[1] + q[1]

    return lax.associative_scan(fn, (jax.nn.sigmoid(x), x))[1]


WORDS = np.random.default_rng(0).integers(0, 2**31, (2, 1031, 3), np.int32)


@pytest.mark.parametrize(
    ("fn", "delay", "state"),
    [
        (lambda x: lax.associative_scan(scramble, x, axis=1), 0, 1 + 58 * 6),
        (jax.vmap(jax.jit(lambda x: lax.associative_scan(scramble, x[3:]))), 3, 1 + 58 * 6),
    ],
)
def test_any_function_gives_the_trees_result(fn, delay, state):
    model = pulsify(fn, 4, in_axes=1).bind(WORDS)
    stream = model.stream()
    parts = [stream.push(WORDS[:, :6]), stream.push(WORDS[:, 6:]), stream.close()]
    np.testing.assert_array_equal(np.concatenate(parts, 1), jax.jit(fn)(WORDS))
    assert (model.delay, model.max_length) == (delay, None)
    assert sum(x.size for x in jax.tree.leaves(model.init().buffers)) == state


def test_a_bfloat16_sum_goes_on_past_256():
    x = np.ones((1000, 1), jnp.bfloat16)
    assert run(pulsify(lambda x: lax.associative_scan(jnp.add, x), 8).bind(x).stream(), x, 333)[-1] == 1000


def test_the_top_level_agrees_with_the_tree_and_never_fills(monkeypatch):
    for name, value in {"_TOP": 3, "_ROWS": 6, "_HAS_TOTAL": 8}.items():
        monkeypatch.setattr(prefixes, name, value)
    x = WORDS[0, :100]
    tree = jax.jit(lambda x: lax.associative_scan(scramble, x))(x[:31])
    np.testing.assert_array_equal(prefixes.counting_scan(scramble, x, False, 0)[:31], tree)
    np.testing.assert_array_equal(prefixes.counting_scan(jnp.add, x, False, 0), np.cumsum(x, 0, np.int32))


def test_gradients_reach_the_input_and_what_the_function_closes_over():
    def gradient(fn):
        return jax.jit(jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)))(normal(3), normal(13, 3))

    for got, expected in zip(gradient(pulsify(recurrence, 4, in_axes=(None, 0))), gradient(recurrence)):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_an_axis_that_is_not_time_keeps_the_tree():
    @jax.jit
    def fn(x):
        across = lax.associative_scan(lambda a, b: 0.9 * a + b, x, reverse=True, axis=1)
        return lax.associative_scan(lambda a, b: 0.5 * a + b, across)

    model = assert_streams(fn, normal(13, 6), pulse=4, lengths=[6, 13])
    assert (model.min_length, [eqn.name for eqn in model._planned.graph.walk()].count("scan")) == (1, 1)


def test_weak_types_stay_weak():
    def fn(x):
        return x * lax.associative_scan(jnp.multiply, jnp.full(len(x), 0.9))

    x = np.ones(9, jnp.bfloat16)
    assert pulsify(fn, 4)(x).dtype == jax.eval_shape(fn, x).dtype


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: (a + b) / jnp.linalg.norm(a),
        lambda a, b: a + b / max(len(a), 1),
        lambda a, b: a + b + jnp.arange(len(a))[:, None],
        lambda a, b: a[::-1] + b,
    ],
)
def test_a_function_that_mixes_its_items_is_refused_along_time_only(fn):
    x = normal(21, 6)
    with pytest.raises(PulsifyError):
        pulsify(lambda x: lax.associative_scan(fn, x), 4).bind(x)
    across = lambda x: x * lax.associative_scan(fn, normal(6, 2)).sum(1)
    np.testing.assert_allclose(pulsify(across, 4)(x), across(x), 1e-5)
