"""Statistics over time, spelled as people write them."""

import jax
import jax.numpy as jnp
from checks import assert_streams
from jax import lax
from wild.parts import noise, tokens, weight


def test_x_vector_mean_and_deviation():
    def embed(x):
        h = jax.nn.relu(jnp.concatenate([x[:-2], x[1:-1], x[2:]], -1) @ weight(9, 4) + 0.3)
        return jnp.concatenate([h.mean(0), h.std(0, ddof=1), jnp.var(h, axis=0)]) @ weight(12, 2)

    assert_streams(embed, noise(30, 3), lengths=[4, 29])


def test_variance_of_a_signal_with_a_large_offset():
    assert_streams(lambda x: jnp.var(x + 1000.0), noise(300), lengths=[3, 299])


def test_attentive_statistics_pooling():
    def pool(x):
        alpha = jax.nn.softmax(jnp.tanh(x @ weight(3, 4) + 0.1) @ weight(4, 3), axis=1)
        mean = jnp.sum(alpha * x, axis=1)
        return mean, jnp.sqrt(jnp.clip(jnp.sum(alpha * (x - mean[:, None]) ** 2, axis=1), 1e-6))

    assert_streams(pool, noise(2, 30, 3), in_axes=1, lengths=[1, 29])


def test_masked_mean_of_token_embeddings():
    def sentence(ids):
        real = (ids != 0)[:, None]
        pooled = (weight(5, 3)[ids] * real).sum(0) / jnp.maximum(real.sum(), 1)
        return pooled / (1e-6 + jnp.linalg.norm(pooled)), jnp.max(weight(5, 3)[ids], 0, where=real, initial=-9.0)

    assert_streams(sentence, tokens(5, 30), lengths=[1, 29])


def test_scale_invariant_snr():
    def si_snr(estimate, target):
        projection = jnp.dot(estimate, target) / jnp.dot(target, target) * target
        return 10 * jnp.log10(jnp.sum(projection**2) / jnp.sum((estimate - projection) ** 2))

    assert_streams(si_snr, noise(30) + noise(30, seed=1), noise(30), lengths=[3, 29])


def test_covariance_and_loudest_frame():
    def describe(x):
        return jnp.cov(x, rowvar=False), jnp.argmax(jnp.sum(x**2, -1)), jax.nn.logsumexp(x, axis=0)

    assert_streams(describe, noise(30, 3), lengths=[2, 29])


def test_token_histogram():
    assert_streams(lambda ids: jnp.bincount(ids, length=5) / len(ids), tokens(5, 30), lengths=[1, 29])


def test_hmm_likelihood_and_last_posterior():
    def forward(emissions):
        def step(alpha, e):
            alpha = jax.nn.logsumexp(alpha[:, None] + jax.nn.log_softmax(weight(3, 3)), axis=0) + e
            return alpha, jax.nn.softmax(alpha)

        alpha, posteriors = lax.scan(step, emissions[0], emissions[1:])
        return jax.nn.logsumexp(alpha), posteriors[-1], posteriors

    assert_streams(forward, noise(30, 3), lengths=[2, 29])


def test_calibration_on_the_first_frames():
    def normalise(x):
        start = x[: min(len(x), 10)]
        return (x - start.mean(0)) / (start.std(0) + 0.1)

    assert assert_streams(normalise, noise(30, 3), pulse=4, lengths=[3, 10, 29]).delay == 8
