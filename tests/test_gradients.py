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


def skewed(w, x):
    i, j = positions(x)
    table = jnp.log1p(jnp.arange(len(x) - 1, -1, -1.0))[:, None] * w[0]
    bias = jnp.pad(x @ table.T, ((0, 0), (1, 0))).reshape(len(x) + 1, len(x))[1:]
    return attend(x, (j <= i) & (j > i - 6), bias=bias)


def with_backward(fn, backward):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda *xs: (fn(*xs), xs), backward)
    return custom


clipping = with_backward(lambda y: y, lambda _, g: (jnp.clip(g, -0.1, 0.1),))
penalising = with_backward(lambda y: y, lambda xs, g: (g + 0.1 * xs[0],))
reversing = with_backward(lambda y: y, lambda _, g: (-2 * g,))


def scanned(body):
    return lambda w, x: lax.scan(lambda h, v: (jnp.tanh(body(w, h, v)),) * 2, jnp.zeros(4), conv(x))[1]


WEIGHTS_ALONE = {
    "frames without a tangent": lambda w, x: jnp.log(x[2:] ** 2 + x[:-2] ** 2) @ w,
    "integer exponents": lambda w, x: (1e-9 * (1 + w[0] ** 2)) ** jnp.arange(len(x) - 9)[:, None] * x[9:] + x[9:] @ w,
    "a table of distances": skewed,
    "keys that are still to come": lambda w, x: attend(
        x, jnp.greater_equal(*positions(x)), bias=w[0, 0] * jnp.log(x**2 @ x.T**2)
    ),
    "a scan that is singular at 1": scanned(lambda w, h, v: h + (v - v.mean()) / v.std() @ w),
    "a branch that is singular at 1": lambda w, x: lax.cond(w.sum() < 99, lambda: w[0] / (1 - conv(x)), lambda: x),
    "a penalty in a scan": scanned(lambda w, h, v: penalising(h @ w + v)),
    "a penalty on frames": lambda w, x: penalising(x @ w)[2:],
    "a clipped weight in a scan": scanned(lambda w, h, v: h @ clipping(w) + v),
    "a linear backward pass on the first frames": lambda w, x: reversing(x[:5].mean(0) @ w) * x,
    "clipped scores": lambda w, x: (clipping(x @ w @ x.T) * (abs(jnp.subtract(*positions(x))) < 3)) @ x,
    "an inverse for each frame": lambda w, x: lax.map(jnp.linalg.inv, x[:, None] * w + 4 * jnp.eye(4))[:, 0],
}


@pytest.mark.parametrize("name", WEIGHTS_ALONE)
def test_the_gradient_of_the_weights_alone_equals_offline(name):
    fn, pulsed = WEIGHTS_ALONE[name], pulsify(WEIGHTS_ALONE[name], 4, in_axes=(None, 0), max_length=16)
    found, expected = (
        jax.jit(jax.grad(lambda w, run=run: jnp.sin(run(w, X)).sum()))(W) for run in (partial(by_steps, pulsed), fn)
    )
    assert np.isfinite(expected).all() and expected.any()
    np.testing.assert_allclose(found, expected, 2e-3, 2e-4)


def test_streams_with_clocks_of_their_own_have_a_gradient():
    def fn(w, x):
        i, j = positions(x)
        return attend(conv(x), (j <= i) & (j > i - 3), bias=jnp.exp(w[0, 0] * (i - j)))

    def loss(w, batched):
        model = pulsify(fn, 4, in_axes=(None, 0)).bind(w, X)
        states = [model.init(), model.step(model.init(), X[:4])[0]]
        if batched:
            return jax.vmap(model.step, (0, None))(jax.tree.map(lambda *xs: jnp.stack(xs), *states), X[4:8])[1].sum()
        return sum(model.step(state, X[4:8])[1].sum() for state in states)

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    np.testing.assert_allclose(gradient(W, True), gradient(W, False), 1e-4, 1e-5)


def rounded(forward):
    custom = jax.custom_vjp(lambda y: jnp.round(y))
    custom.defvjp(lambda y: (forward(custom, y), None), lambda _, g: (g,))
    return custom


BATCHED = {
    "a scan": lambda w, x: rnn(conv(x) @ w),
    "a branch in a scan": scanned(lambda w, h, v: lax.cond(v[0] > 0, lambda: h @ w + v, lambda: h)),
    "a scan over layers": lambda w, x: lax.scan(lambda h, g: (jnp.tanh(h * g),) * 2, conv(x), w)[1].prod(0),
    "an associative scan": lambda w, x: lax.associative_scan(lambda a, b: a * w[0] / 2 + b, jnp.sin(x.T).T),
    "a long pool": lambda w, x: lax.reduce_window(x @ w, -np.inf, lax.max, (16, 1), (1, 1), [(15, 0), (0, 0)]),
    "a rule with a value of its own": lambda w, x: rounded(lambda _, y: y + 0.25)(conv(x) @ w) ** 2,
}


@pytest.mark.parametrize("name", BATCHED)
def test_the_loss_and_the_gradient_of_a_batch(name):
    xs = normal(14, 4, 14)  # as many recordings as frames, so that no shape shows a swap of the two

    def trained(run):
        return jax.jit(jax.value_and_grad(lambda w: (jax.vmap(run, (None, 2))(w, xs) * xs.transpose(0, 2, 1)).sum()))(W)

    pulsed = pulsify(BATCHED[name], 4, in_axes=(None, 0))
    chex.assert_trees_all_close(trained(partial(by_steps, pulsed)), trained(BATCHED[name]), rtol=2e-3, atol=2e-3)


def test_forward_mode_gives_no_tangent_to_what_the_weights_do_not_move():
    def fn(w, x):
        h, energy = lax.scan(lambda c, v: ((c[0] @ w + v, c[1] / 2 + v * v), c), (jnp.zeros(4),) * 2, x)[1]
        return h * jnp.sqrt(energy)

    tangent = lambda run: jax.jvp(lambda w: run(w, X), (W,), (W,))[1]
    np.testing.assert_allclose(tangent(pulsify(fn, 4, in_axes=(None, 0))), tangent(fn), 1e-4, 1e-4)


def test_a_second_derivative_goes_through_the_forward_rule():
    fn = lambda w, x: rounded(lambda custom, y: custom(y))(x * w) * w
    curvature = lambda run: jax.grad(jax.grad(lambda w: run(w, X).sum()))(0.7)
    np.testing.assert_allclose(curvature(pulsify(fn, 4, in_axes=(None, 0))), curvature(fn), 1e-4)


def test_a_second_derivative_where_frames_are_equal():
    fn = lambda w, x: lax.cumlogsumexp(w * jnp.arange(len(x))[:, None] + 0 * x, 0)
    curvature = lambda run: jax.jit(jax.grad(jax.grad(lambda w: run(w, X).sum())))(0.0)
    np.testing.assert_allclose(curvature(partial(by_steps, pulsify(fn, 4, in_axes=(None, 0)))), curvature(fn), 1e-4)


REFUSED = {
    "inverses at once": lambda w, x: jnp.linalg.inv(x[:, None] * w + 4 * jnp.eye(4))[:, 0],
    "an operand that only the derivative reads": lambda w, x: with_backward(
        lambda hard, soft: jnp.cumsum(hard, 0), lambda _, g: (None, g)
    )(lax.stop_gradient(jnp.round(x @ w)), x @ w),
    "a loss that the backward pass adds": lambda w, x: with_backward(lambda y, loss: y, lambda _, g: (g, 1.0))(
        x, (w**2).sum()
    ),
    "a penalty on frames that the end leaves out": lambda w, x: penalising(x @ w)[:-6],
    "clipping on the first frames": lambda w, x: clipping(x[:5].mean(0) @ w) * x,
    "a penalty on scores": lambda w, x: (penalising(x @ w @ x.T) * (abs(jnp.subtract(*positions(x))) < 3)) @ x,
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_derivative_that_steps_cannot_add_up_is_refused(name):
    pulsed = pulsify(REFUSED[name], 4, in_axes=(None, 0))
    np.testing.assert_allclose(pulsed(W, X), REFUSED[name](W, X), 1e-4, 1e-4)
    for run in pulsed, partial(by_steps, pulsed):
        with pytest.raises(PulsifyError, match=r"test_gradients\.py") as refusal:
            jax.eval_shape(jax.grad(lambda w, run=run: run(w, X).sum()), W)
        assert refusal.value.reason is Reason.GRADIENT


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
