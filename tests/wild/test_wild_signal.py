"""Convolutional, spectral and recurrent models, spelled as people write them."""

import math

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.scipy.signal as jss
import numpy as np
import pytest
from checks import assert_streams
from jax import lax
from wild.parts import noise, weight

from pulsejax import PulsifyError


def test_frames_by_numpy_indices():
    def spectrogram(x):
        count = 1 + (len(x) - 12) // 4
        index = np.arange(12)[None, :] + 4 * np.arange(count)[:, None]
        return jnp.abs(jnp.fft.rfft(x[index] * np.hanning(12))) ** 2

    assert assert_streams(spectrogram, noise(50), lengths=[12, 47]).delay == 2


def test_kaldi_frames_padded_up_by_ceil():
    def energies(x):
        x = jnp.append(x[0], x[1:] - 0.97 * x[:-1])
        count = 1 + math.ceil((len(x) - 10) / 4)
        x = jnp.concatenate([x, jnp.zeros((count - 1) * 4 + 10 - len(x))])
        index = np.tile(np.arange(10), (count, 1)) + np.tile(np.arange(0, count * 4, 4), (10, 1)).T
        return jnp.log1p(jnp.sum(x[index] ** 2, axis=1))

    assert_streams(energies, noise(50), lengths=[11, 42, 45])


def test_scipy_stft_gate_istft():
    def gate(x):
        _, _, z = jss.stft(x, nperseg=16, noverlap=12)
        _, y = jss.istft(z * jax.nn.sigmoid(jnp.abs(z) - 0.1), nperseg=16, noverlap=12)
        return y[: len(x)]

    assert_streams(gate, noise(70), lengths=[33, 70])


def test_image_resize_linear_upsampling():
    def upsample(x):
        return jax.image.resize(jnp.tanh(x + 0.3), (2 * x.shape[0], x.shape[1]), "linear")

    assert assert_streams(upsample, noise(20, 3), pulse=4, lengths=[2, 19]).delay == 1


def test_image_resize_nearest_upsampling():
    def upsample(x):
        return jax.image.resize(x + 1, (3 * x.shape[0], x.shape[1]), "nearest")

    assert assert_streams(upsample, noise(20, 3), pulse=4, lengths=[1, 19]).delay == 0


def test_image_resize_of_frequency_only():
    def shrink(x):
        return jax.image.resize(x, (x.shape[0], 4), "cubic")

    assert assert_streams(shrink, noise(20, 7), pulse=4, lengths=[1, 19]).delay == 0


def test_ufunc_accumulate_drawdown():
    def drawdown(returns):
        wealth = jnp.multiply.accumulate(1 + 0.05 * returns)
        return 1 - wealth / jnp.maximum.accumulate(wealth), jnp.logical_or.accumulate(returns > 1)

    assert assert_streams(drawdown, noise(30), lengths=[1, 29]).delay == (0, 0)


def test_moving_average_by_cumsum_difference_needs_pad_not_insert():
    def average(padded):
        total = jnp.cumsum(padded)
        return (total[5:] - total[:-5]) / 5

    assert assert_streams(lambda x: average(jnp.pad(x, (1, 0))), noise(30), lengths=[5, 29]).delay == 4
    with pytest.raises(PulsifyError, match=r"jnp\.insert"):
        assert_streams(lambda x: average(jnp.insert(x, 0, 0.0)), noise(30))


def test_mamba_block():
    def mamba(x):
        u, gate = jnp.split(x @ weight(3, 8) + weight(8), 2, axis=-1)
        u = jax.vmap(lambda row, taps: jnp.convolve(row, taps)[: len(row)], (1, 0), 1)(u, weight(4, 3))
        u = jax.nn.silu(u + weight(4))
        dt = jax.nn.softplus(u @ weight(4, 4))
        decay = jnp.exp(jnp.einsum("ld,dn->ldn", dt, -jnp.exp(weight(4, 2))))
        drive = jnp.einsum("ld,ln,ld->ldn", dt, u @ weight(4, 2, seed=1), u)
        _, h = lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, drive))
        return (jnp.einsum("ldn,ln->ld", h, u @ weight(4, 2, seed=2)) + u) * jax.nn.silu(gate)

    assert assert_streams(mamba, noise(30, 3), lengths=[2, 29]).delay == 0


def test_s5_with_a_vmapped_operator():
    pole = jnp.exp(-0.2 + 1j * weight(4))

    @jax.vmap
    def operator(first, second):
        return second[0] * first[0], second[0] * first[1] + second[1]

    def s5(u):
        poles = pole * jnp.ones((u.shape[0], 4))
        _, states = jax.lax.associative_scan(operator, (poles, jax.vmap(lambda v: weight(4, 3) @ v + 0j)(u)))
        return jax.vmap(lambda h: 2 * (weight(3, 4) @ h).real)(states)

    assert assert_streams(s5, noise(30, 3), lengths=[1, 29]).delay == 0


def test_min_gru_in_log_space_with_a_batch():
    def min_gru(x):
        k = x @ weight(3, 3) + weight(3)
        keep = jnp.pad(jnp.cumsum(-jax.nn.softplus(k), axis=1), ((0, 0), (1, 0), (0, 0)))
        values = jnp.concatenate([jnp.full((2, 1, 3), -0.5), jnp.tanh(x) - jax.nn.softplus(-k)], axis=1)
        return jnp.exp(keep + lax.cumlogsumexp(values - keep, axis=1))[:, 1:]

    assert assert_streams(min_gru, noise(2, 22, 3), in_axes=1, lengths=[1, 21]).delay == 0


def test_rwkv_token_shift():
    def channel_mix(x):
        previous = jnp.roll(x, 1, axis=0).at[0].set(0.0)
        return jax.nn.relu((0.7 * x + 0.3 * previous) @ weight(3, 3) + 0.1) ** 2

    assert assert_streams(channel_mix, noise(20, 3), lengths=[1, 19]).delay == 0


def test_smoother_started_from_the_first_frame():
    def pcen(x):
        energy = x**2
        _, smooth = lax.scan(lambda m, e: (0.9 * m + 0.1 * e,) * 2, energy[0], energy)
        return (energy / (1e-2 + smooth) ** 0.8 + 2) ** 0.5

    assert assert_streams(pcen, noise(20, 3), lengths=[1, 19]).delay == 0


def test_scan_over_indices():
    def envelope(x):
        def step(level, t):
            level = jnp.maximum(0.8 * level, jnp.abs(x[t]))
            return level, level

        return lax.scan(step, 0.0, jnp.arange(len(x)))[1]

    assert assert_streams(envelope, noise(20), lengths=[1, 19]).delay == 0


def test_phase_vocoder_unwrap_and_gradient():
    def frequency(phase):
        return jnp.gradient(jnp.unwrap(3 * phase, axis=0), axis=0)

    assert assert_streams(frequency, noise(20, 2), lengths=[2, 19]).delay == 1


def test_median_filter_by_stacked_slices():
    def median(x):
        padded = jnp.pad(x, 2, mode="symmetric")
        return jnp.median(jnp.stack([padded[k : k + len(x)] for k in range(5)]), axis=0)

    assert assert_streams(median, noise(20), lengths=[3, 19]).delay == 2


def test_dense_layer_on_flattened_batch():
    def head(x):
        batch, time, width = x.shape
        return jnp.tanh(x.reshape(-1, width) @ weight(3, 5) + weight(5)).reshape(batch, time, -1)

    assert assert_streams(head, noise(2, 20, 3), in_axes=1, lengths=[1, 19]).delay == 0


def test_vocoder_with_waveform_and_mel():
    conv = eqx.nn.Conv1d(3, 2, 3, padding=1, key=jax.random.key(0))

    def vocoder(wave, mel):
        return jnp.tanh(wave[:, None] + jnp.repeat(conv(mel.T).T, 4, axis=0))

    assert assert_streams(vocoder, noise(40), noise(10, 3), pulse=(8, 2), lengths=[4, 36]).delay == 4


def test_harmonic_synthesiser_by_interp():
    def synth(pitch):
        frames = len(pitch)
        per_sample = jnp.interp(jnp.arange(4 * frames) / 4, jnp.arange(frames), pitch)
        return jnp.sin(jnp.cumsum(0.1 * per_sample))

    assert assert_streams(synth, noise(20), pulse=4).delay == 4


def test_rational_resampler_by_zero_stuffing():
    def resample(x):
        stuffed = jnp.zeros(3 * len(x)).at[::3].set(x)
        return jss.convolve(stuffed, weight(7), mode="same")[::2]

    assert_streams(resample, noise(30), pulse=4, lengths=[3, 29])


def test_default_stride_two_convolutions():
    net = nn.Sequential([nn.Conv(4, (3,), 2, bias_init=nn.initializers.ones), nn.relu, nn.Conv(2, (3,), 2)])
    params = net.init(jax.random.key(0), noise(2, 8, 3))
    assert_streams(net.apply, params, noise(2, 32, 3), in_axes=(None, 1), length_multiple=4, lengths=[4, 28])


def test_dual_path_rnn_over_chunks():
    def dual_path(x):
        chunks = jnp.pad(x, ((0, -len(x) % 4), (0, 0))).reshape(-1, 4, 3)
        cell = lambda h, v: (jnp.tanh(h @ weight(3, 3) + v + 0.2),) * 2
        within = jax.vmap(lambda c: lax.scan(cell, jnp.ones(3), c, reverse=True)[1])(chunks)
        across = lax.scan(cell, jnp.ones((4, 3)), within)[1]
        return across.reshape(-1, 3)[: len(x)]

    assert assert_streams(dual_path, noise(30, 3), lengths=[3, 29]).delay == 0


def test_video_with_temporal_shift():
    def shift_module(video):
        out = jnp.zeros_like(video)
        out = out.at[:-1, ..., 0].set(video[1:, ..., 0]).at[1:, ..., 1].set(video[:-1, ..., 1])
        out = out.at[..., 2].set(video[..., 2])
        return nn.avg_pool(out + 1, (2, 2), (2, 2))

    assert assert_streams(shift_module, noise(12, 4, 4, 3), pulse=2, lengths=[2, 11]).delay == 1


def test_fade_in_and_out():
    def fade(x):
        n = min(len(x), 6)
        x = x.at[:n].multiply(jnp.linspace(0, 1, n))
        return x.at[-n:].multiply(jnp.linspace(1, 0, n))

    assert_streams(fade, noise(30), lengths=[4, 7, 29])


def test_overlap_save_by_patches():
    def filtered(x):
        blocks = lax.conv_general_dilated_patches(x[None, None], (8,), (4,), [(4, 0)])[0].T
        return jnp.fft.irfft(jnp.fft.rfft(blocks) * jnp.fft.rfft(weight(5), 8))[:, 4:].ravel()

    assert assert_streams(filtered, noise(30), lengths=[4, 29]).delay == 0
