"""argmax, argmin and top_k over the keys that a mask leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_streams
from jax import lax
from layers import normal, positions, run, state_elements

from pulsejax import Flag, PulsifyError, Reason, pulsify

X = np.round(1.5 * normal(29, 4))  # whole numbers, so that scores tie, and do so in any order of summation


def window(i, j):
    return (j <= i) & (i - j < 5)


def scores(x, mask=window, fill=-jnp.inf):
    return jnp.where(mask(*positions(x)), x @ x.T, fill)


def by_key(x, fill=-jnp.inf):
    """Each key scores its own first channel, bit for bit."""
    return jnp.where(window(*positions(x)), x[:, 0], fill)


# name: (mask, fill, pulse, delay, frames of state)
MASKS = {
    "window": (window, -jnp.inf, 1, 0, 4),
    "look-ahead": (lambda i, j: abs(i - j) <= 1, -jnp.inf, 4, 1, 2),
    "sinks": (lambda i, j: (j <= i) & ((j < 2) | (i - j < 3)), -1e5, 3, 0, 4),
    "rows with no key": (lambda i, j: (j < i) & (i - j < 4) & (i % 3 > 0), -1e9, 2, 0, 3),
}


@pytest.mark.parametrize("name", MASKS)
def test_ties_and_short_rows_rank_as_offline(name):
    mask, fill, pulse, delay, frames = MASKS[name]

    def fn(x):
        s = scores(x, mask, fill) / 3
        return s.argmax(1), (-s).argmin(1), *lax.top_k(s, 6)

    model = assert_streams(fn, X, pulse=pulse, lengths=[29])
    assert (set(model.delay), state_elements(model), model.min_length) == ({delay}, 4 * frames, 6)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_nans_infinities_and_zeros_rank_as_offline(dtype):
    x = np.array([-np.inf, -np.inf, 1, np.nan, 2, np.nan, np.inf, -0.0, 0, -0.0, 0, -1] + [-np.inf, -np.nan] * 4)

    def fn(x):
        return by_key(x).argmax(1), by_key(x, jnp.inf).argmin(1), by_key(x, 1e9).T.argmin(0), *lax.top_k(by_key(x), 3)

    assert_streams(fn, x[:, None].astype(dtype), pulse=3, lengths=[20])


def test_heads_strided_keys_and_masks_from_data():
    def fn(x):
        i, j = jnp.arange(len(x))[:, None], 2 * jnp.arange(len(x[::2]))
        s = jnp.einsum("qhd,khd->khq", x.reshape(-1, 2, 2), x[::2].reshape(-1, 2, 2))
        s = jnp.where(window(i, j).T[:, None], jnp.where(x[::2, :1, None] > 0, s, -1e9), -jnp.inf)
        return s.argmax(0), *lax.top_k(s, 2, axis=0)

    assert set(assert_streams(fn, X, pulse=4, lengths=[29]).delay) == {0}


def test_integers_and_booleans():
    def fn(x):
        seen, s = window(*positions(x)), x @ x.T
        return (seen & (s > 2)).argmax(1), seen.argmax(1), *lax.top_k(jnp.where(seen, s, -(2**31)), 3)

    assert state_elements(assert_streams(fn, X.astype(np.int32), pulse=4, lengths=[29])) == 16


def test_the_chosen_keys_gather_with_a_bounded_reach():
    def fn(x):
        seen = window(*positions(x)) & (x[:, 0] > 0)
        return x[lax.top_k(jnp.where(seen, x @ x.T, -jnp.inf), 3)[1]]

    model = assert_streams(fn, X, pulse=1, lengths=[3, 29])
    assert model.delay == 2  # the first query picks masked keys up to 2
    assert state_elements(model) == 4 * (6 + 3) + 4 + 2 * 3  # a history and a head of x, the mask, and waiting keys


def sparse_by_threshold(x):
    s = scores(x) / 4
    return jax.nn.softmax(jnp.where(s >= lax.top_k(s, 3)[0][:, -1:], s, -jnp.inf)) @ x


def sparse_by_gather(x):
    best, keys = lax.top_k(scores(x) / 4, 3)
    return jnp.einsum("qk,qkd->qd", jax.nn.softmax(best), x[keys])


@pytest.mark.parametrize(("fn", "frames"), [(sparse_by_threshold, 4), (sparse_by_gather, 7)])
def test_sparse_attention_and_its_gradient(fn, frames):
    model = assert_streams(fn, X, pulse=4, lengths=[29], gradients=fn is sparse_by_gather)
    assert (model.delay, state_elements(model)) == (0, 4 * frames)
    assert (model.max_length is None) == (fn is sparse_by_threshold)  # only keys are absolute positions


@pytest.mark.parametrize(("mask", "pulse", "max_length"), [(lambda i, j: j <= i, 8, 300), (window, 256, None)])
def test_a_cache_by_its_fill_and_a_long_pulse_by_blocks(mask, pulse, max_length):
    x = np.round(1.5 * normal(299, 4))

    def fn(x):
        return lax.top_k(scores(x, mask), 3)[1]

    np.testing.assert_array_equal(run(pulsify(fn, pulse, max_length=max_length).bind(x).stream(), x, pulse), fn(x))


@pytest.mark.parametrize(
    ("fn", "first"),
    [
        (lambda x: by_key(x, -1e9).argmax(1), -np.inf),
        (lambda x: by_key(x, 1e4).argmin(1), 2e4),
        (lambda x: lax.top_k(by_key(x), 2)[0], -np.nan),
    ],
)
def test_a_first_key_behind_the_fill_is_flagged(fn, first):
    x = np.float32([first, 1, 2, 3])[:, None]
    model = pulsify(fn, 4).bind(x)
    assert model.step(model.init(), x)[0].flags == Flag.BELOW_FILL
    with pytest.raises(PulsifyError, match="ranks behind the mask's fill"):
        run(model.stream(), x, 4)
    late = np.float32([1, 2, 3] + [first] * 8)[:, None]  # here the masked keys that take its place are known
    np.testing.assert_array_equal(run(model.stream(), late, 4), fn(late))


@pytest.mark.parametrize(
    ("fn", "reason", "words"),
    [
        (lambda x: (x @ x.T + jnp.where(window(*positions(x)), 0, -jnp.inf)).argmax(1), Reason.FUTURE, "only added"),
        (lambda x: lax.argmax(scores(x), 1, np.int8), Reason.NO_RULE, "overflows int8"),
        (lambda x: lax.argmax(x, 0, np.int8), Reason.NO_RULE, "overflows int8"),
        (lambda x: scores(x).argmin(1), Reason.FUTURE, "argmin"),
        (lambda x: lax.top_k(scores(x, fill=0.0), 2), Reason.FUTURE, "top_k"),
        (lambda x: lax.top_k(x[:, 0], 2), Reason.FUTURE, "top_k along time"),
        (lambda x: scores(x, lambda i, j: j <= i).argmax(1), Reason.MEMORY, "max_length"),
    ],
)
def test_refusals(fn, reason, words):
    with pytest.raises(PulsifyError, match=words) as caught:
        pulsify(fn, 4).bind(X)
    assert caught.value.reason is reason
