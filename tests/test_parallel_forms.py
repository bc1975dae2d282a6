"""Layers in the parallel form that they are trained in, and convolutions by FFT, stream with constant state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import retention as example
from checks import assert_streams
from layers import normal, state_elements

from pulsejax import PulsifyError, Reason, pulsify

X, W = normal(21, 4), normal(4, 3, seed=1) / 2


def gaps(x):
    return jnp.arange(len(x))[:, None] - jnp.arange(len(x))


def scores(w, x):
    return (x @ w + 0.2) @ x[:, :3].T


def gates(w, x):
    return jax.nn.log_sigmoid(x @ w + 1)


def linear_attention(w, x):
    s = jnp.tril(jnp.exp(x @ w) @ jnp.exp(x[:, :3]).T)
    return s / s.sum(1, keepdims=True) @ x


def retention(w, x):
    return jnp.where(gaps(x) >= 0, scores(w, x) * jnp.tanh(w[0, 0] - 1) ** abs(gaps(x)), 0) @ x


def gated_per_channel(w, x):
    kept = jnp.cumsum(gates(w, x), 0)
    return jnp.tril((x @ w * jnp.exp(kept)) @ (x[:, :3] * jnp.exp(-kept)).T, -1) @ x


def rwkv(w, x):
    gap, k = gaps(x)[..., None], 60 * x @ w
    logits = jnp.where(gap == 0, w[0] + k, k - (gap - 1) * jnp.exp(w[1]))
    return (jax.nn.softmax(jnp.where(gap >= 0, logits, -jnp.inf), 1) * x[:, :3]).sum(1)


def by_rows(a):
    return jnp.cumsum(jnp.where(jnp.tri(a.shape[-1], k=-1, dtype=bool), a[..., None], 0), -2)


def by_differences(a):
    return jnp.cumsum(a, -1)[..., None] - jnp.cumsum(a, -1)[..., None, :]


def mamba2(between):
    def decays(a):
        return jnp.exp(jnp.where(jnp.tri(a.shape[-1], dtype=bool), between(a), -jnp.inf))

    def fn(w, u):
        x = jnp.pad(u, ((0, -len(u) % 4), (0, 0))).reshape(-1, 4, 4)
        b, c, a = x[..., :3], x @ w, gates(w, x)[..., 0]
        added = jnp.einsum("cjn,cj,cjd->cnd", b, decays(a)[:, -1], x)
        states = jnp.einsum("zc,cnd->znd", decays(jnp.pad(a.sum(1), (1, 0)))[:, 1:], added)[:-1]
        y = (c @ b.mT * decays(a)) @ x + jnp.exp(a.cumsum(1))[..., None] * (c @ states)
        return y.reshape(-1, 4)[: len(u)]

    return fn


def by_fft(x, kernel, size):
    return jnp.fft.irfft(jnp.fft.rfft(x, size, 0) * jnp.fft.rfft(kernel, size, 0), size, 0)


def s4d(w, x):
    kernel = (w * jnp.exp((1j * w - abs(w[::-1])) * jnp.arange(len(x))[:, None, None])).sum(2).real
    return by_fft(x, kernel, 2 * len(x))[: len(x)]


def hyena(w, x):
    return by_fft(x, jnp.tanh(jnp.arange(len(x))[:, None] * w[:, 0]), 2 * len(x))[: len(x)]


# A state is kept twice: the second array holds what rounding has lost. One more number is the largest key so far.
LAYERS = {
    "linear attention": (linear_attention, 1, 0, 2 * (12 + 3) + 2),
    "retention": (retention, 3, 0, 2 * 12 + 1),
    "gated per channel": (gated_per_channel, 2, 0, 2 * 12 + 1 + 2 * 3 + 3 + 4),
    "rwkv": (rwkv, 2, 0, 3 * (2 + 3 + 3) + 2 + 2 * 3),
    "mamba-2 by rows": (mamba2(by_rows), 4, 0, 2 * 12 + 1 + 12 + 1),
    "mamba-2 by differences": (mamba2(by_differences), 4, 0, 2 * 12 + 1 + 12 + 1),
    "looking ahead": (lambda w, x: jnp.tril(scores(w, x), 2) @ x, 2, 2, 2 * 12 + 1 + 2 * 3),
    "s4d": (s4d, 4, 0, 2 * 12 + 1),
    "waves": (lambda w, x: jnp.tril(jnp.cos(w[0, 0] * gaps(x)) * jnp.sin(gaps(x) / 3)) @ x, 2, 0, 2 * (2 * 4 + 1)),
    "fixed kernel, padded far": (lambda w, x: by_fft(x, w.T, 2 * len(x) + 2)[: len(x)], 4, 0, 2 * 4),
    "fixed kernel": (lambda w, x: jax.scipy.signal.fftconvolve(x, w.T, "same", axes=0), 4, 1, 2 * 4),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_parallel_form_streams_with_constant_state(name):
    fn, pulse, delay, size = LAYERS[name]
    gradients = name in ("rwkv", "mamba-2 by rows", "s4d")
    model = assert_streams(fn, W, X, pulse=pulse, in_axes=(None, 0), lengths=[21], gradients=gradients)
    assert (model.delay, state_elements(model), model.max_length) == (delay, size, None)


@pytest.mark.parametrize("dtype", [np.int8, jnp.float8_e5m2, bool])
def test_a_kernel_keeps_the_casts_that_it_gets_after_its_padding(dtype):
    def fn(x):
        kernel = jnp.pad(3 * W.T, ((0, len(x)), (0, 0))).astype(dtype).astype(np.float32)
        return by_fft(x, kernel, len(x) + 3)[: len(x)]

    assert_streams(fn, X, pulse=4, lengths=[21], gradients=False)


def test_any_kernel_of_positions_streams_under_max_length():
    with pytest.raises(PulsifyError, match="max_length"):
        pulsify(hyena, 4, in_axes=(None, 0)).bind(W, X)
    model = assert_streams(hyena, W, X, pulse=4, in_axes=(None, 0), max_length=24, lengths=[21])
    assert (model.delay, state_elements(model)) == (0, 24 * 4)


@pytest.mark.parametrize("kernel", [lambda v: jnp.cumprod(jnp.tanh(v)), lambda v: jnp.exp(jnp.cumsum(-abs(v)))])
def test_a_running_total_that_is_read_at_the_distance_is_no_decay(kernel):
    def fn(x):
        return jnp.tril(kernel(x[:, 0])[jnp.maximum(gaps(x), 0)]) @ x

    with pytest.raises(PulsifyError, match="max_length"):
        pulsify(fn, 4).bind(X)
    assert_streams(fn, X, pulse=4, max_length=24, lengths=[21], gradients=False)


def test_max_length_keeps_the_cache_that_saved_streams_hold():
    assert state_elements(pulsify(retention, 4, in_axes=(None, 0), max_length=24).bind(W, X)) == 24 * (3 + 4)


REFUSED = {
    "scores that do not factor": (lambda x: jnp.tril(jnp.tanh(x @ x.T)) @ x, Reason.MEMORY),
    "a difference that would cancel": (lambda x: jnp.tril((x[:, :1] - x[:, 0]) ** 2) @ x, Reason.MEMORY),
    "a range that may overflow": (lambda x: jnp.tril(x @ x.T).astype(jnp.float16).astype(x.dtype) @ x, Reason.MEMORY),
    "powers that overflow apart": (
        lambda x: (lambda i, j: jnp.tril(0.5**i / 0.5**j) @ x)(*jnp.indices((len(x),) * 2)),
        Reason.MEMORY,
    ),
    "a decay that is no exponential": (lambda x: jnp.tril(1 / (1 + abs(gaps(x)))) @ x, Reason.MEMORY),
    "segment sums that are no exponent": (lambda x: jnp.tril(by_rows(x[:, 0])) @ x, Reason.NO_RULE),
    "circular by one frame": (lambda x: by_fft(x, W.T, len(x) + 1), Reason.FUTURE),
    "a correlation": (lambda x: jnp.fft.ifft(jnp.fft.fft(x.T, 2 * len(x)).conj()).T[: len(x)], Reason.FUTURE),
    "half a spectrum": (lambda x: jnp.fft.ifft(jnp.fft.fft(x.T, 2 * len(x)).real + 0j).T[: len(x)], Reason.FUTURE),
    "past a long kernel": (lambda x: by_fft(x, 0.5 ** gaps(x)[:, :1], 2 * len(x))[1 : len(x) + 1], Reason.FUTURE),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_proved_is_refused(name):
    fn, reason = REFUSED[name]
    with pytest.raises(PulsifyError) as refusal:
        pulsify(fn, 4).bind(X)
    assert refusal.value.reason is reason


def test_factors_that_overflow_in_one_order_stop_the_stream():
    stream = pulsify(lambda x: jnp.tril(x[:, :1] * x[:, 1]) @ x[:, 2], 1).bind(X).stream()
    with pytest.raises(PulsifyError, match="overflows"):
        stream.push(np.float32([[1e20, 1e20, 1e-20, 0]]))


def summed_gates(x):
    return jnp.cumsum(jax.nn.log_sigmoid(x[:, 0]))


@pytest.mark.parametrize(
    "decay",
    [
        lambda x: jnp.exp(summed_gates(x))[:, None] * jnp.exp(-summed_gates(x)),
        lambda x: jnp.cumprod(jax.nn.sigmoid(x[:, 0]))[:, None] / jnp.cumprod(jax.nn.sigmoid(x[:, 0])),
        lambda x: 0.45 ** jnp.arange(len(x))[:, None] * 0.45 ** -jnp.arange(len(x)),
    ],
)
def test_a_decay_in_two_factors_stops_the_stream_before_it_overflows_offline(decay):
    def fn(x):
        return jnp.tril(decay(x)) @ x

    x = normal(160, 2)
    stream = pulsify(fn, 4).bind(x).stream()
    np.testing.assert_allclose(stream.push(x[:80]), fn(x[:80]), 1e-4, 1e-4)
    assert not np.isfinite(fn(x)).all()
    with pytest.raises(PulsifyError, match="one exponent"):
        stream.push(x[80:])


def test_a_decay_in_one_exponent_streams_until_its_running_sum_could_overflow():
    def fn(x):
        return jnp.exp(jnp.where(gaps(x) >= 0, summed_gates(x)[:, None] - summed_gates(x), -jnp.inf)) @ x[:, 1]

    x = normal(160, 2)
    stream = pulsify(fn, 4).bind(x).stream()
    np.testing.assert_allclose(stream.push(x), fn(x), 1e-4, 1e-4)
    x[:4, 0] = -1e38
    assert np.isnan(fn(x)).any()
    with pytest.raises(PulsifyError, match="overflows"):
        stream.push(x)


def test_a_finite_fill_streams_until_the_data_outweighs_it():
    def fn(x):
        return jax.nn.softmax(jnp.where(gaps(x) >= 0, x[:, 0] - gaps(x) / 4, -1e4)) @ x

    model = assert_streams(fn, X, pulse=4, lengths=[21])
    with pytest.raises(PulsifyError, match="fill"):
        model.stream().push(X - 2e4)


def test_ten_million_frames_lose_no_accuracy():
    rates = np.float32([0, 1e-7, 1e-3, 2])

    def fn(x):
        kept, seen = jnp.cumsum(-rates * jnp.ones_like(x)[:, None], 0), gaps(x)[..., None] >= 0
        exponents = kept[:, None] - kept, -rates * gaps(x)[..., None]
        return [(jnp.exp(jnp.where(seen, e, -jnp.inf)) * x[:, None]).sum(1) for e in exponents]

    chunk = np.full(1000, 0.1, np.float32)
    model = pulsify(fn, len(chunk)).bind(chunk)

    def step(carry, _):
        state, ys = model.step(carry[0], chunk)
        return (state, [y[-1] for y in ys]), None

    (state, lasts), _ = jax.lax.scan(step, (model.init(), [rates, rates]), None, 10**4)
    wide = np.maximum(rates.astype(float), 1e-30)
    np.testing.assert_allclose(lasts, [0.1 * np.expm1(-wide * 1e7) / np.expm1(-wide)] * 2, rtol=2e-6)
    assert state.flags == 0


def test_the_example_agrees_with_both_forms_in_flat_memory(capsys):
    example.main(["--pushes", "40"])
    state, _, _, *differences = capsys.readouterr().out.splitlines()
    assert state.startswith(f"state: {2 * (2 * 4 * 16 * 16 + 1) * 4:,} bytes")
    assert [float(line.split()[-1]) < 1e-4 for line in differences] == [True, True]


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_frame_that_would_spoil_a_whole_transform_raises(spoiler):
    def fn(x):
        size = 2 * len(x) + 2
        return jnp.fft.irfft(jnp.fft.rfft(x, size) * jnp.fft.rfft(jnp.array([1.0, 2.0, 3.0]), size), size)[: len(x)]

    x = np.r_[np.ones(8), spoiler, np.ones(3)]
    stream = pulsify(fn, 4).bind(x).stream()
    np.testing.assert_allclose(stream.push(x[:8]), fn(x[:8]), 1e-5)
    assert not np.isfinite(fn(x)).any()
    with pytest.raises(PulsifyError, match="NaN"):
        stream.push(x[8:])
