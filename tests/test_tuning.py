"""The CPU lowering's passes apply where they should, and keep results and the logical state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from layers import conv, dense, normal, positions, run

from pulsejax import pulsify
from pulsejax._lower.program import Program
from pulsejax._lower.xla import tuning

X = normal(36, 8)


def within_frames(x):
    frames = jnp.stack([x, x**2], 1)[:, :, :1]
    return lax.conv_general_dilated(frames, normal(5, 2, 3), (1,), [(1, 1)])[..., 0]


def multi_head(x):
    i, j = positions(x)
    q, k, v = (dense(x, seed=seed).reshape(-1, 2, 4) for seed in range(3))
    scores = jnp.where((j <= i) & (i - j < 40), jnp.einsum("qhd,khd->hqk", q, k), -jnp.inf)
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v)


def rnn_with_input_projection(x):
    def step(h, frame):
        h = jnp.tanh(jnp.concatenate([normal(4, 8), normal(4, 8, seed=1)]) @ frame / 3 + h @ normal(8, 8) / 3)
        return h, h

    return lax.scan(step, jnp.ones(8), x)[1]


def wide(x, columns):
    return jnp.tanh(dense(x, 256)) @ (normal(256, columns) / 16)


# name: (function, convolutions left, matrix products, a shape among the prepared weights)
CASES = {
    "siblings merge": (
        lambda x: conv(x, 3, (4, 0), dilation=2) * conv(x, 3, (4, 0), dilation=2, seed=5),
        0,
        1,
        (24, 16),
    ),
    "many taps": (lambda x: conv(x, 41, (20, 20), stride=2), 0, 1, (328, 8)),
    "taps that see only padding": (within_frames, 0, 1, (2, 5)),
    "depthwise with a multiplier": (lambda x: conv(x, 4, (2, 1), groups=8, out=16), 0, 0, (4, 16)),
    "grouped is left alone": (lambda x: conv(x, groups=2), 1, 0, (3, 4, 8)),
    "weights first": (lambda x: jnp.einsum("oi,ti->ot", normal(5, 8), x).T, 0, 1, (8, 5)),
    "a few panels": (lambda x: wide(x, 128), 0, 3, (256, 64)),
    "a stack of panels": (lambda x: wide(x, 384), 0, 2, (6, 256, 64)),
    "row sums": (lambda x: jax.nn.standardize(dense(x, 48)), 0, 3, (8, 48)),
    "caches": (multi_head, 0, 4, (8, 24)),
    "scan": (rnn_with_input_projection, 0, 2, (8, 8)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pass_applies_and_keeps_results(name):
    fn, convolutions, products, shape = CASES[name]
    model = pulsify(fn, 4).bind(X)
    outcomes = []
    for platform in ("tpu", "cuda", "cpu"):
        program = Program(model._planned.plan, platform)
        weights, step = program.prepare([]), jax.jit(program.step, static_argnums=3)
        state, narrow = step(weights, program.init(weights), [X[:4]], 1)
        outcomes.append((narrow, step(weights, state, [np.tile(X[4:], (3, 1))], 24)))
    chex.assert_trees_all_close(*outcomes, atol=1e-4)
    text = step.lower(weights, state, [X[:4]], 1).as_text()
    assert (text.count("stablehlo.convolution"), text.count("stablehlo.dot_general")) == (convolutions, products)
    assert shape in [w.shape for w in weights]
    np.testing.assert_allclose(run(model.stream(engine="xla"), X, 4), fn(X), atol=1e-4)


@pytest.mark.parametrize(("start", "combine", "stride"), [(0.0, lax.add, 1), (-np.inf, lax.max, 2)])
def test_long_pooling_is_built_by_doubling(start, combine, stride):
    def fn(x):
        return lax.reduce_window(x, start, combine, (21, 1), (stride, 1), ((17, 3), (0, 0)))

    model = pulsify(fn, 4).bind(X)
    program = Program(model._planned.plan, "cpu")
    assert "reduce_window" not in jax.jit(program.step).lower([], model.init(), [X[:4]]).as_text()
    np.testing.assert_allclose(run(model.stream(engine="xla"), X, 4), fn(X), atol=1e-4)


def test_weights_past_the_budget_for_copies_stay_as_they_are(monkeypatch):
    monkeypatch.setattr(tuning, "_MOST_COPIED", 1000)
    w = jnp.asarray(normal(384, 256) / 16)

    def fn(w, x):
        return jnp.inner(wide(x, 256), w)

    model = pulsify(fn, 4, in_axes=(None, 0)).bind(w, X)
    assert any(x is model._originals[0] for x in Program(model._planned.plan, "cpu").prepare(model._originals))
    np.testing.assert_allclose(run(model.stream(engine="xla"), X, 4), fn(w, X), atol=1e-4)
    slope = jax.grad(lambda x: model.step(model.init(), x)[1].sum())(X[:4])
    np.testing.assert_allclose(slope, jax.grad(lambda x: fn(w, x).sum())(X[:4]), atol=1e-3)


def test_batches_of_a_pool_use_plain_matrices_over_the_same_state():
    def fn(x):
        return multi_head(wide(x, 384)[:, :8])

    pool = pulsify(fn, 4).bind(X).pool(5, engine="xla")
    keys = [pool.open() for _ in range(5)]
    first = pool.push({key: X[:12] * (1 + key / 9) for key in keys})
    second = pool.push({key: X[12:20] * (1 + key / 9) for key in keys[1:]})
    last = run(pool.detach(3), X[20:] * (1 + 3 / 9), 4)
    np.testing.assert_allclose(np.concatenate([first[3], second[3], last]), fn(X * (1 + 3 / 9)), atol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int32])
def test_the_top_one_of_a_frame_needs_no_sort(dtype):
    special = [-np.nan, -np.inf, -2, -1, -0.0, 0, 6e-8, 1e-40, 1, np.inf, np.nan]
    numbers = np.array([-(2**31), -1, 0, 2**31 - 1] if dtype is np.int32 else special).astype(dtype)
    x = np.stack(np.meshgrid(numbers, numbers), -1).reshape(-1, 2, 1)  # every pair

    def fn(x):
        return lax.top_k(x, 1, axis=1)

    model = pulsify(fn, 1).bind(x)
    for platform, sorts in (("tpu", True), ("cpu", False)):
        step = jax.jit(Program(model._planned.plan, platform).step, static_argnums=3)
        for width in (1, len(x)):
            compiled = step.lower([], model.init(), [x[:width]], width).compile()
            assert (" sort(" in compiled.as_text()) == sorts
            found = jax.tree.leaves(compiled([], model.init(), [x[:width]])[1])
            for ours, theirs in zip(found, fn(x[:width]), strict=True):
                np.testing.assert_array_equal(np.asarray(ours, float), np.asarray(theirs, float))


def test_xla_cancels_no_pair_of_operations_that_offline_keeps_apart():
    def fn(x):
        grown = jnp.exp(x)[1:]
        roots = jnp.sqrt((x**8 * x**8)[1:]), jnp.sqrt((x + 1) ** 8 * (x + 1) ** 8)
        return jnp.log(grown), grown * jnp.exp(-x / 2)[1:], grown / jnp.exp(x - 1)[1:], grown**0.25, *roots

    x = np.resize(np.float32([0.5, 300, -300, 100]), 13)
    for found, expected in zip(pulsify(fn, 4)(x), fn(jnp.asarray(x)), strict=True):
        assert not np.isfinite(expected).all()
        np.testing.assert_allclose(found, expected, 1e-5)
