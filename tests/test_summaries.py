"""Sums that use other summaries equal offline on extreme data, or raise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_pushes_equal
from jax import lax
from layers import normal

from pulsejax import Flag, PulsifyError, pulsify

X = normal(23)


def test_masked_frames_stay_out_of_the_running_maximum():
    def fn(scores, mask):
        weights = jnp.where(mask, jnp.exp(scores - jnp.max(scores, where=mask, initial=-jnp.inf)), 0)
        return (
            jax.nn.logsumexp(scores, where=mask),
            weights.sum(),
            jax.nn.softmax(scores, where=mask) @ jnp.cos(t(mask)),
        )

    mask = np.arange(23) % 3 != 0
    assert_pushes_equal(fn, np.where(mask, X - 200, np.resize([120, np.nan, np.inf], 23)).astype("f"), mask)


def t(x):
    return jnp.arange(len(x))


def test_a_cast_between_floats_only_rounds_and_nan_comes_through():
    def fn(s, v):
        return (jax.nn.softmax(s).astype(jnp.bfloat16).astype("f") * s).sum(), v.var(), jax.nn.softmax(s) @ v

    assert_pushes_equal(fn, 2 * X + 100, np.where(np.arange(23) == 7, np.nan, X), tolerance=1e-2)


@pytest.mark.parametrize("fn", [lambda x: (x.max() - x).mean(), lambda x: lax.div(x, x.min()).astype("f").sum()])
def test_integer_arithmetic_is_not_taken_for_real(fn):
    with pytest.raises(PulsifyError, match="only at the end"):
        pulsify(fn, 4).bind(np.ones(8, np.int16))


def test_overflow_underflow_and_division_by_zero_raise_at_the_end():
    model = assert_pushes_equal(lambda x: ((x / abs(x).max()) ** 2).sum(), X * 1e9)
    for scale in (1e25, 1e-25, 0):
        stream = model.stream()
        stream.push(X * scale)
        with pytest.raises(PulsifyError, match=r"(?s)overflows.*test_summaries\.py.*Scale the signal"):
            stream.close()
    assert model.end(model.init(), X[:4] * 1e25, length=4, return_state=True)[0].flags == Flag.OUT_OF_RANGE


@pytest.mark.parametrize("term", [lambda x: x * x.max(), lambda x: (x - x.mean()) * x.min()])
def test_terms_that_overflow_offline_raise_though_their_sum_is_small(term):
    x = np.float32([1, -1] * 4) * 3e19
    stream = pulsify(lambda x: term(x).sum(), 4).bind(x).stream()
    stream.push(x)
    assert not np.isfinite(term(jnp.asarray(x))).any()
    with pytest.raises(PulsifyError, match="overflows"):
        stream.close()


@pytest.mark.parametrize("term", [lambda x: x / x.min() * x[:, ::-1], lambda x: (x - x.mean()) / x.max() * x])
def test_terms_that_underflow_before_a_large_factor_raise_but_silence_does_not(term):
    stream = pulsify(lambda x: term(x).sum(), 4).bind(normal(8, 2)).stream()
    stream.push(normal(8, 2) * 1e-23)
    with pytest.raises(PulsifyError, match="Scale the signal"):
        stream.close()
    assert pulsify(lambda x: ((x / (x.max() + 1e-12)) ** 2).sum(), 4)(np.zeros(9, np.float32)) == 0


def test_a_residual_that_cancels_raises():
    def residual(estimate, target):
        return ((estimate - estimate @ target / (target @ target) * target) ** 2).sum()

    stream = assert_pushes_equal(residual, X + 0.1 * normal(23, seed=1), X, tolerance=1e-3).stream()
    stream.push(X + 1e-4 * normal(23, seed=1), X)
    with pytest.raises(PulsifyError, match="cancels"):
        stream.close()


def test_a_running_logsumexp_does_not_stall():
    model = pulsify(lax.cumlogsumexp, 1).bind(X)
    x = np.r_[16, np.zeros(200_000)].astype("f")
    y = jax.jit(lambda x: lax.scan(model.step, model.init(), x[:, None])[1])(x)
    np.testing.assert_allclose(y[-1], np.log(np.exp(16) + 200_000), 1e-6)


def test_a_mask_leaves_frames_out_in_a_float_with_no_infinity():
    def fn(x, is_real):
        return jnp.where(is_real, jnp.exp(x - x.max()), 0).sum()

    assert_pushes_equal(fn, np.float32([1, -20, 1, 0, 1]).astype(jnp.float8_e4m3fn), np.arange(5) != 3)


@pytest.mark.parametrize(
    "term", [lambda x: ((x - x.max()) / abs(x).max()) ** 2, lambda x: jnp.where(x > 1, x * x.max(), 0)]
)
def test_a_term_that_may_overflow_a_narrow_float_is_refused(term):
    with pytest.raises(PulsifyError, match="Convert to float32"):
        pulsify(lambda x: term(x).mean(), 4).bind(X.astype("float16"))
    assert_pushes_equal(lambda x: term(x.astype("float32")).mean(), X.astype("float16"))


@pytest.mark.parametrize(("term", "peak"), [(lambda x: jnp.exp(x - x.min()), 12), (lambda x: (x - x.mean()) ** 2, 400)])
def test_a_softmax_or_a_variance_that_overflows_a_narrow_float_raises(term, peak):
    stream = assert_pushes_equal(lambda x: term(x).mean(), X.astype("float16"), tolerance=2e-3).stream()
    stream.push(np.float16([0, 0, 0, 0, 0, 0, peak]))
    with pytest.raises(PulsifyError, match="overflows"):
        stream.close()
