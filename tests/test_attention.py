"""Masks by meaning, caches, the skew trick, and rows that see no key."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_streams
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import attend, dense, normal, positions, run, state_elements, windowed

import pulsejax
from pulsejax import Flag, PulsifyError, Reason, pulsify

X = normal(29, 4)

# name: (mask, pulse, delay, cached frames of keys)
MASKS = {
    "block diagonal": (lambda i, j: i // 4 == j // 4, 8, 0, 0),
    "chunk window": (lambda i, j: (i // 4 >= j // 4) & (i // 4 - j // 4 <= 2), 4, 0, 8),
    "shifted grid": (lambda i, j: (i + 1) // 4 == (j + 1) // 4, 4, 1, 1),
    "chunks that the pulse does not divide": (lambda i, j: i // 3 == j // 3, 2, 2, 4),
    "window wider than the pulse": (lambda i, j: (j <= i) & (i - j < 10), 1, 0, 9),
    "window narrower than the pulse": (lambda i, j: abs(i - j) <= 1, 16, 1, 2),
    "sinks": (lambda i, j: (j <= i) & ((j < 2) | (i - j < 4)), 3, 0, 5),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_cache_holds_what_the_mask_needs(name):
    mask, pulse, delay, cached = MASKS[name]
    model = assert_streams(
        lambda x: attend(x, mask(*positions(x))), X, pulse=pulse, lengths=[1, 29], gradients=delay > 0
    )
    assert model.delay == delay
    assert state_elements(model) == 4 * (2 * cached + delay)  # keys, values, and the queries that wait
    assert model.max_length is None


SIDES = st.builds(
    lambda chunk, shift: lambda i, j: (i + shift) // chunk - (j + shift) // chunk, st.integers(1, 4), st.integers(0, 2)
)
COMPARISONS = st.builds(
    lambda side, wrap, compare, c: lambda i, j: compare(wrap(side(i, j)), c),
    SIDES,
    st.sampled_from([abs, operator.neg, operator.pos, lambda lag: lag % 3]),
    st.sampled_from([operator.le, operator.gt, operator.eq, operator.ne]),
    st.integers(-2, 3),
)
RANDOM_MASKS = st.recursive(
    COMPARISONS,
    lambda masks: (
        st.builds(
            lambda join, a, b: lambda i, j: join(a(i, j), b(i, j)),
            st.sampled_from([operator.and_, operator.or_]),
            masks,
            masks,
        )
        | st.builds(lambda a: lambda i, j: ~a(i, j), masks)
    ),
    max_leaves=3,
)


@settings(max_examples=24)
@given(RANDOM_MASKS, st.sampled_from([None, 4, 9]), st.sampled_from([1, 2, 3, 12]))
def test_random_masks_against_brute_force(drawn, reach, pulse):
    def mask(i, j):
        return (drawn(i, j) & (abs(i - j) <= (reach or 10**9))) | (i == j)

    def fn(x):
        return attend(x, mask(*positions(x)))

    i, j = np.arange(120, 144)[:, None], np.arange(264)[None]
    seen = np.where(mask(i, j), j, i)
    if abs(seen - i).max() > 60:
        with pytest.raises(PulsifyError, match=r"whole future|unbounded memory"):
            pulsify(fn, pulse).bind(X)
        return
    arrived = (seen.max(1) // pulse + 1) * pulse
    delay = (arrived - pulse - i[:, 0]).clip(0).max(initial=-1, where=arrived - pulse > i[:, 0]).clip(0)
    history = ((i[:, 0] + delay) // pulse * pulse - seen.min(1)).max().clip(0)
    model = pulsify(fn, pulse).bind(X)
    assert (model.delay, state_elements(model)) == (delay, 4 * (2 * history + delay))
    np.testing.assert_allclose(run(model.stream(), X, 5), fn(X), atol=1e-4)


def step_cost(fn, max_length):
    model = pulsify(fn, 4, max_length=max_length).bind(X)
    return jax.jit(model.step).lower(model.init(), X[:4]).compile().cost_analysis()["flops"], state_elements(model)


def test_state_work_and_arrays_follow_the_window_and_not_the_length():
    (work, state), (long_work, long_state) = (step_cost(windowed, n) for n in (64, 100_000))
    wide_work, wide_state = step_cost(lambda x: windowed(x, back=50), 100_000)
    assert (state, long_state, wide_state) == (2 * 5 * 4, 2 * 5 * 4, 2 * 50 * 4)
    products = 2 * (3 * 4 * 4 * 4 + 2 * 4 * 9 * 4)  # three projections, then 4 queries by 9 keys, twice
    assert products < work < 5 * products
    assert long_work < 1.1 * work < wide_work / 2
    program = jax.jit(pulsify(windowed, 4)).lower(jax.ShapeDtypeStruct((5003, 4), "float32"))
    assert program.compile().memory_analysis().temp_size_in_bytes < 5003 * 5003 * 4 / 100


def causal(x):
    i, j = positions(x)
    return attend(x, j <= i)


def test_full_causal_attention_needs_max_length_and_stops_there():
    with pytest.raises(PulsifyError, match="max_length") as refusal:
        pulsify(causal, 4).bind(X)
    assert refusal.value.reason is Reason.MEMORY
    model = assert_streams(causal, X, pulse=4, max_length=30, lengths=[3, 29, 30])
    assert state_elements(model) == 2 * 30 * 4
    stream = model.stream()
    first = stream.push(X)
    with pytest.raises(PulsifyError, match="max_length=30"):
        stream.push(X[:2])
    np.testing.assert_allclose(np.concatenate([first, stream.close()]), causal(X), atol=1e-4)
    state, _ = model.step(model.init(), X[:28])
    assert state.flags == 0
    assert model.step(state, X[:4])[0].flags == Flag.TOO_LONG
    assert model.end(state, X[:4], length=3, return_state=True)[0].flags == Flag.TOO_LONG


@pytest.mark.parametrize("read", [lambda table, n: table[:n], lambda table, n: table[jnp.arange(n)]])
def test_a_position_table_that_runs_out_sets_max_length(read):
    table = jnp.asarray(normal(40, 4))
    model = assert_streams(lambda x: x + read(table, len(x)), X, pulse=4, lengths=[40])
    assert model.max_length == 40


def relative(x, rows):
    return dense(x, seed=5) @ dense(jnp.sin(rows[:, None] * jnp.array([1, 0.3, 0.1, 0.03])), seed=6).T


def skew_by_pad(x):
    n = len(x)
    padded = jnp.pad(relative(x, jnp.arange(n - 1, -n, -1)), ((0, 0), (1, 0)))
    return padded.reshape(2 * n, n)[1:].reshape(n, 2 * n - 1)[:, :n]


def skew_flat(x):
    n = len(x)
    flat = jnp.concatenate([relative(x, jnp.arange(n - 1, -n, -1)), jnp.zeros((n, 1))], 1).ravel()
    return jnp.pad(flat, (0, n - 1)).reshape(n + 1, 2 * n - 1)[:n, n - 1 :]


def skew_public(x):
    n = len(x)
    return pulsejax.diag_gather(relative(x, jnp.arange(n - 1, -n, -1)), n - 1, n)


@pytest.mark.parametrize("skew", [skew_by_pad, skew_flat, skew_public])
def test_the_skew_trick_folds_and_its_table_is_a_constant(skew):
    def fn(x):
        i, j = positions(x)
        return attend(x, (i // 4 >= j // 4) & (i // 4 - j // 4 <= 2), bias=skew(x))

    np.testing.assert_allclose(skew(X), skew_by_pad(X), atol=1e-5)
    model = assert_streams(fn, X, pulse=4, lengths=[2, 29])
    assert (model.delay, model.max_length) == (0, None)
    assert "diag_gather" in str(model.explain())
    assert any(12 + 4 - 1 in weight.shape for weight in jax.tree.leaves(model))
    assert "sine" not in jax.jit(model.step).lower(model.init(), X[:4]).as_text()


def test_diag_gather_offline():
    x = normal(2, 3, 5)
    expected = [[[row[2 + k - i] if 2 + k - i < 5 else 0 for k in range(4)] for i, row in enumerate(m)] for m in x]
    np.testing.assert_array_equal(jax.jit(jax.vmap(lambda m: pulsejax.diag_gather(m, 2, 4)))(x), expected)
    np.testing.assert_array_equal(jax.grad(lambda x: pulsejax.diag_gather(x, 2, 4).sum())(x[0])[1], [0, 1, 1, 1, 1])


def padded_layer(x, valid):
    i, j = positions(x)
    return attend(x, valid[None] & (abs(i - j) < 2), -1e9)


VALID = np.arange(29) % 11 < 7


def test_a_row_that_the_data_empties_raises():
    model = assert_streams(padded_layer, X, np.arange(29) % 2 == 0, pulse=4, lengths=[29])
    stream = model.stream()
    for call in (lambda: stream.push(X, VALID), stream.close, lambda: pulsify(padded_layer, 4)(X, VALID)):
        with pytest.raises(PulsifyError, match=r"(?s)saw no key.*layers\.py"):
            call()
    assert model.step(model.init(), X[:28], VALID[:28])[0].flags == Flag.EMPTY_ROW


def test_empty_rows_that_never_reach_the_output_stream():
    def masked_at_the_end(x, valid):
        return padded_layer(x + padded_layer(x, valid), valid) * valid[:, None]

    def first_row_dropped(x):
        return windowed(x, 3, -1, -1e9)[1:]

    def masked_by_any(x):
        i, j = positions(x)
        mask = (j < i - 2) & (j > i - 30)
        return jnp.where(mask.any(1, keepdims=True), attend(x, mask, -1e9), 0)

    assert_streams(masked_at_the_end, X, VALID, pulse=4, lengths=[29])
    assert_streams(first_row_dropped, X, pulse=4, lengths=[29])
    assert_streams(masked_by_any, X, pulse=4, lengths=[29])


def test_an_empty_row_under_minus_infinity_is_nan_as_offline():
    y = run(pulsify(lambda x: windowed(x, 3, -1), 1).bind(X).stream(), X[:6], 1)
    assert np.isnan(y[0]).all()
    np.testing.assert_allclose(y, windowed(X[:6], 3, -1), atol=1e-5)


def test_a_padding_bias_hidden_in_the_data_raises():
    stream = pulsify(lambda x, b: attend(x, abs(operator.sub(*positions(x))) < 2, -1e9, b), 4).bind(X, X[:, 0]).stream()
    with pytest.raises(PulsifyError, match="saw no key"):
        stream.push(X, np.where(VALID, 0, -1e9))
