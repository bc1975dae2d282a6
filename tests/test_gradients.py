"""Gradients through `pulsed(...)` and through `step` equal the offline ones."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from layers import attend, conv, normal, positions, rnn, windowed

from pulsejax import PulsifyError, Reason, pulsify

X, W = normal(14, 4), normal(4, 4) / 2


@jax.custom_vjp
def clipped_backwards(x, gain):
    return x * gain


clipped_backwards.defvjp(
    lambda x, gain: (x * gain, (x, gain)), lambda saved, g: (jnp.clip(g, -0.1, 0.1), 3 * (g * saved[0]).sum(0))
)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), 2 * tangents[0]))

CASES = {
    "singular at the filler": lambda w, x: (
        conv(w[0] / jnp.sqrt(conv(x @ w) ** 2 + x**2), 3, (0, 0)) + jnp.log(x[2:] ** 2)
    ),
    "learned first state": lambda w, x: lax.scan(lambda h, f: (jnp.tanh(h @ w + f),) * 2, w[1], conv(x))[1],
    "attention": lambda w, x: windowed(x @ w, 3, 2),
    "cache": lambda w, x: attend(x @ w, jnp.greater_equal(*positions(x)), -1e9),
    "prefix and first frames": lambda w, x: rnn(jnp.concatenate([w, x]))[4:] / x[:6].std(0),
    "cumulative": lambda w, x: lax.cumlogsumexp(conv(x @ w), 0) + jnp.cumsum(x, 0),
    "own derivatives": lambda w, x: conv(straight_through(clipped_backwards(conv(x @ w), w[0]))),
    "a solve for each frame": lambda w, x: jnp.linalg.solve(w + 4 * jnp.eye(4), conv(x).T).T,
    "a kink on scores": lambda w, x: (
        (jax.nn.relu(x @ (w - W) @ x.T) * (abs(jnp.subtract(*positions(x))) < 3)) @ x + x @ w
    ),
    "pooling": lambda w, x: jax.nn.softmax(conv(x) @ w[0]) @ x + (x @ w).var(0) + x.max(0),
}


def by_steps(pulsed, w, x):
    model = pulsed.bind(w, x)
    state, ys = lax.scan(model.step, model.init(), x[:12].reshape(3, 4, 4))
    tail = model.end(state, jnp.concatenate([x[12:], jnp.full((2, 4), jnp.nan)]), length=jnp.array(2))
    if model.delay is None:
        return tail
    return jnp.concatenate([*ys, tail])[model.delay :][: model.out_length(14)]


def gradient(fn):
    return jax.jit(jax.grad(lambda w, x: jnp.sin(fn(w, x)).sum(), (0, 1)))(W, X)


@pytest.mark.parametrize("name", CASES)
def test_equal_offline(name):
    pulsed, expected = pulsify(CASES[name], 4, in_axes=(None, 0), max_length=16), gradient(CASES[name])
    assert all(np.isfinite(g).all() and g.any() for g in expected)
    chex.assert_trees_all_close(gradient(pulsed), expected, rtol=2e-3, atol=2e-4)
    chex.assert_trees_all_close(gradient(lambda w, x: by_steps(pulsed, w, x)), expected, rtol=2e-3, atol=2e-4)


def window_and_first_keys(x):
    i, j = positions(x)
    return (abs(i - j) < 3) | (j < 2)


TIED = {
    "over time": lambda x: x.max(0) - 2 * x.min(0),
    "over time and channels": lambda x: x.max(),
    "in bfloat16": lambda x: x.astype(jnp.bfloat16).min(0).astype(np.float32),
    "inside a sum": lambda x: jnp.exp(x - x.max(0)).mean(0),
    "bins": lambda x: jnp.ones((3, 4)).at[jnp.arange(len(x)) % 3].max(x),
    "a long window": lambda x: lax.reduce_window(x, -np.inf, lax.max, (33, 1), (1, 1), [(32, 0), (0, 0)]),
    "two spans of keys": lambda x: jnp.where(window_and_first_keys(x), x[:, :1] * x[:, 1], np.inf).min(1),
}


@pytest.mark.parametrize("name", TIED)
def test_tied_frames_share_the_gradient_as_they_do_offline(name):
    fn, x = lambda w, x: TIED[name](x), np.sign(X)
    pulsed = pulsify(fn, 4, in_axes=(None, 0))
    found, expected = (
        jax.jit(jax.grad(lambda x, run=run: jnp.sin(run(W, x)).sum()))(x) for run in (partial(by_steps, pulsed), fn)
    )
    assert expected.any()
    np.testing.assert_allclose(found, expected, 2e-2 if "bfloat16" in name else 1e-5, 1e-6)


def test_weights_that_the_function_closes_over():
    streamed = gradient(lambda w, x: pulsify(lambda x: conv(x @ w), 4)(x))
    chex.assert_trees_all_close(streamed, gradient(lambda w, x: conv(x @ w)), rtol=1e-4, atol=1e-5)


@jax.custom_jvp
def crosses_time(x):
    return conv(x)


crosses_time.defjvp(lambda primals, tangents: (crosses_time(*primals), tangents[0]))


@jax.custom_vjp
def normalised_backwards(x):
    return x


normalised_backwards.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))


@jax.custom_gradient
def reversed_sign(x):
    return jnp.cumsum(x, 0), lambda g: -g


@jax.custom_vjp
def damped_when_long(x):
    return x


damped_when_long.defvjp(lambda x: (x, None), lambda _, g: (g * (0.5 if len(g) > 5000 else 1.0),))


@pytest.mark.parametrize("custom", [crosses_time, normalised_backwards, reversed_sign, damped_when_long])
def test_only_the_gradient_of_a_derivative_that_crosses_time_is_refused(custom):
    pulsed = pulsify(lambda w, x: custom(x @ w), 4, in_axes=(None, 0))
    np.testing.assert_allclose(pulsed(W, X), custom(X @ W), atol=1e-5)
    with pytest.raises(PulsifyError, match=r"test_gradients\.py") as caught:
        gradient(pulsed)
    assert caught.value.reason is Reason.GRADIENT


def scaled_backwards(factor):
    fn = jax.custom_vjp(jnp.tanh)
    fn.defvjp(lambda v: (jnp.tanh(v), None), lambda _, g: (factor * g,))
    return fn


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: lax.scan(lambda h, v: (f(h / 4 + v),) * 2, jnp.zeros(4), x)[1],
        lambda f, x: x * f(x[0]),
        lambda f, x: f(x.sum(0)),
    ],
)
def test_a_derivative_without_a_time_axis_may_not_read_the_length_either(use):
    def gradient(fn):
        return jax.grad(lambda x: fn(x).sum())(X)

    fixed, reading = lambda x: use(scaled_backwards(3), x), lambda x: use(scaled_backwards(1 / len(x)), x)
    np.testing.assert_allclose(gradient(pulsify(fixed, 2)), gradient(fixed), 1e-5)
    pulsed = pulsify(reading, 2)
    model = pulsed.bind(X)
    np.testing.assert_allclose(jax.jit(pulsed)(X), reading(X), atol=1e-5)
    for run in pulsed, lambda x: model.end(model.init(), x[:2], length=2):
        with pytest.raises(PulsifyError, match=r"(?s)changes with the length.*test_gradients\.py") as refusal:
            gradient(run)
        assert refusal.value.reason is Reason.GRADIENT


def passing_gradients(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda xs, tangents: (fn(*xs), tangents[0]))
    return custom


def test_a_derivative_on_scores_is_kept_unless_it_reaches_past_their_mask():
    def gradient(fn):
        return jax.grad(lambda x: fn(x).sum())(X)

    def near(x):
        return 1.0 * (abs(jnp.arange(len(x))[:, None] - jnp.arange(len(x))) < 2)

    rounded = lambda x: passing_gradients(lambda s: jnp.round(s))(x @ x.T * near(x)) @ x
    np.testing.assert_allclose(gradient(pulsify(rounded, 2)), gradient(rounded), atol=1e-4)
    pruned = lambda x: passing_gradients(lax.mul)(x @ x.T, near(x)) @ x
    np.testing.assert_allclose(pulsify(pruned, 2)(X), pruned(X), atol=1e-4)
    with pytest.raises(PulsifyError, match="own derivative"):
        gradient(pulsify(pruned, 2))
