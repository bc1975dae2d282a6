"""Gather, scatter, events and summaries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_streams
from layers import conv, dense, normal, rnn, state_elements

import pulsejax
from pulsejax import PulsifyError, pulsify

X = normal(27, 3)
LAGS = np.random.default_rng(0).integers(-3, 9, 27)


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_context_by_gather(mode):
    def fn(x):
        return jnp.take(x, jnp.arange(len(x))[:, None] + jnp.array([0, 1, 3]), 0, mode=mode)

    assert assert_streams(fn, X, pulse=4, lengths=[2, 27]).delay == 3


@pytest.mark.parametrize("combine", ["set", "add", "multiply", "max"])
@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_scatter_along_time(combine, mode):
    def fn(x):
        return getattr(x.at[jnp.arange(0, len(x), 2) + 1], combine)(x[::2] + 1, mode=mode)

    assert assert_streams(fn, X, pulse=4, lengths=[26, 27]).delay == 0


def test_variable_delay_line():
    def fn(x, lag):
        return x[jnp.maximum(jnp.arange(len(x)) - jnp.clip(lag, 0, 5), 0)]

    model = assert_streams(fn, X, LAGS, pulse=4)
    assert (model.delay, state_elements(model), model.max_length) == (0, 15, None)


def test_echo_at_a_learned_delay():
    def fn(x):
        lag = (4 * jax.nn.sigmoid(x[:, 0])).astype(int)
        return x.at[jnp.arange(len(x)) + lag].add(0.5 * x)

    assert assert_streams(fn, X, pulse=2, lengths=[27]).delay == 0


def test_overlap_add_and_scipy_round_trip():
    def fn(wave):
        spectrum = jax.scipy.signal.stft(wave, nperseg=8, noverlap=6)[2]
        return jax.scipy.signal.istft(spectrum * jnp.tanh(abs(spectrum)), nperseg=8, noverlap=6)[1]

    assert assert_streams(fn, normal(41), pulse=4).delay == 6


def test_overlap_add_with_a_hop_whose_positions_outgrow_int32():
    def fn(x):
        return jnp.zeros(256 * (len(x) + 1)).at[256 * jnp.arange(len(x))[:, None] + jnp.arange(512)].add(x)

    assert assert_streams(fn, normal(5, 512), pulse=2, lengths=[5]).max_length is None


def test_onsets_come_with_absolute_times():
    def onsets(x):
        return pulsejax.nonzero(x[1:] - x[:-1] > 1)

    stream = assert_streams(onsets, X, pulse=4).stream()
    found = np.concatenate([stream.push(X[:9]), stream.push(X[9:]), stream.close()])
    assert found.dtype == np.int64
    np.testing.assert_array_equal(found, np.argwhere(X[1:] - X[:-1] > 1))
    np.testing.assert_array_equal(pulsify(onsets, 4)(X), onsets(X))
    fixed = jax.jit(pulsify(onsets, 4))(X)
    assert (fixed.indices.shape, fixed.count) == ((78, 2), len(found))


def test_greedy_ctc_decoding():
    def decode(logits):
        best = logits.argmax(1)
        emitted = (best != 0) & (best != jnp.pad(best, (1, 0))[:-1])
        return pulsejax.nonzero(emitted[:, None] & (best[:, None] == jnp.arange(3)))

    stream = pulsify(decode, 4).bind(X).stream()
    logits = np.eye(3)[[0, 1, 1, 0, 1, 2, 2, 0, 0, 2]]
    assert np.concatenate([stream.push(logits), stream.close()]).tolist() == [[1, 1], [4, 1], [5, 2], [9, 2]]


def test_nonzero_can_only_be_returned():
    with pytest.raises(PulsifyError, match="nonzero"):
        pulsify(lambda x: x[pulsejax.nonzero(x > 0)[:, 0]]).bind(X)


def attentive_statistics(x):
    weights = jax.nn.softmax(dense(x), axis=0)
    mean = (weights * x).sum(0)
    return mean, jnp.sqrt((weights * (x - mean) ** 2).sum(0) + 1e-3)


SUMMARIES = {
    "moments": lambda x: (conv(x).mean(0), x.var(0), x.std(), ((x - x.mean(0)) ** 3).mean(0)),
    "extremes": lambda x: ((x - 9).max(0), x.argmin(0), (x > 2).any(), jax.nn.logsumexp(x, 0)),
    "last frames": lambda x: (rnn(x)[-1], dense(x[-2:]), x[0], len(x)),
    "covariance": lambda x: (x - x.mean(0)).T @ (x - x.mean(0)) / len(x),
    "attentive statistics": attentive_statistics,
    "masked": lambda x: (x.var(0, where=x > -1), jax.nn.softmax(x[:, 0], where=x[:, 1] > -1) @ x),
    "pooling over no frames": lambda x: jax.nn.softmax(x[3:, 0]) @ x[3:],
    "histogram": lambda x: jnp.zeros(3, int).at[x.argmax(1)].add(1),
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_summaries_come_from_small_accumulators(name):
    model = assert_streams(SUMMARIES[name], X, pulse=4, lengths=[3, 24, 27])
    assert not jax.tree.leaves((model.delay, model.stream().push(X)))
    assert state_elements(model) < 200


def test_long_sums_do_not_drift():
    x = 1000 + normal(400_000)
    x[0] = 0
    model = pulsify(lambda x: (x.mean(), x.var()), 1).bind(x)
    state, _ = jax.lax.scan(model.step, model.init(), x[:, None])
    np.testing.assert_allclose(model.end(state, x[:1], length=0), [x.mean(dtype=float), x.var(dtype=float)], rtol=1e-4)


def test_statistics_of_the_first_frames_feed_the_stream():
    model = assert_streams(lambda x: (x - x[:6].mean(0)) / x[:6].std(0), X, pulse=4, lengths=[5, 6, 27])
    assert (model.delay, model.min_length) == (4, 6)


def test_a_constant_is_added_at_fixed_frames():
    assert_streams(lambda x: x.at[jnp.array([1, 2])].add(7), np.arange(24, dtype=np.int16), pulse=4, lengths=[6, 24])
