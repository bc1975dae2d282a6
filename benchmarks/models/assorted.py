"""Small and large models of many kinds, which stream at any pulse. Each gives its function and a frame's shape."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.models.layers import causal_conv, dense, draw, layer_norm, noise

Made = tuple[Callable[[jax.Array], jax.Array], tuple[int, ...]]
_layer = lambda *shape: draw(np.random.default_rng(shape), *shape)


def _scanned(step: Callable, start: object, x: jax.Array) -> jax.Array:
    return lax.scan(step, start, x)[1]


def fir(taps: int) -> Made:
    return lambda x: jnp.convolve(jnp.pad(x, (taps - 1, 0)), noise(taps), "valid"), ()


def biquads(sections: int, *channels: int) -> Made:
    def step(state: list, x: jax.Array) -> tuple:
        following = []
        for first, second in state:
            y = 0.2 * x + first
            following.append((0.4 * x + 0.5 * y + second, 0.2 * x - 0.3 * y))
            x = y
        return following, x

    return functools.partial(_scanned, step, [(np.zeros(channels, np.float32),) * 2] * sections), channels


def compressor() -> Made:
    def fn(x: jax.Array) -> jax.Array:
        follow = lambda level, size: (level + jnp.where(size > level, 0.1, 0.001) * (size - level),) * 2
        decibels = 20 * jnp.log10(_scanned(follow, 0.0, abs(x).max(1)) + 1e-6)
        return x * 10 ** (-0.75 * jax.nn.relu(decibels + 20) / 20)[:, None]

    return fn, (2,)


def running_median(size: int) -> Made:
    return lambda x: jnp.sort(jnp.stack([x[k : len(x) - size + 1 + k] for k in range(size)], -1))[..., size // 2], (3,)


def log_mel(size: int) -> Made:
    bank = abs(noise(size // 2 + 1, 80))
    return lambda x: jnp.log(abs(jnp.fft.rfft(x * np.hanning(size))) ** 2 @ bank + 1e-6), (size,)


def spectral_gate(size: int) -> Made:
    def fn(x: jax.Array) -> jax.Array:
        spectra = jnp.fft.rfft(x)
        floor = _scanned(lambda mean, power: (0.9 * mean + 0.1 * power,) * 2, jnp.ones(size // 2 + 1), abs(spectra))
        return jnp.fft.irfft(spectra * jax.nn.sigmoid(abs(spectra) - floor))

    return fn, (size,)


def lstm(width: int) -> Made:
    def step(state: tuple, x: jax.Array) -> tuple:
        enter, forget, new, leave = jnp.split(x + state[0] @ _layer(width, 4 * width)["w"], 4)
        cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
        hidden = jax.nn.sigmoid(leave) * jnp.tanh(cell)
        return (hidden, cell), hidden

    return lambda x: _scanned(step, (jnp.zeros(width),) * 2, dense(_layer(13, 4 * width), x)), (13,)


def diagonal_state_space(width: int, modes: int) -> Made:
    poles = np.exp(-0.1 + 1j * noise(width, modes)).astype(np.complex64)

    def step(state: jax.Array, x: jax.Array) -> tuple:
        state = poles * state + x[:, None]
        return state, (state * noise(width, modes, seed=2)).real.mean(1)

    return lambda x: dense(_layer(width, width), jax.nn.gelu(_scanned(step, 0 * poles, x))), (width,)


def selective_state_space(width: int) -> Made:
    def step(state: jax.Array, frame: tuple) -> tuple:
        x, rate, write, read = frame
        state = jnp.exp(-rate[:, None] * np.arange(1, 17)) * state + (rate * x)[:, None] * write
        return state, state @ read

    def fn(x: jax.Array) -> jax.Array:
        u, gate = jnp.split(dense(_layer(width, 4 * width), x), 2, -1)
        u = jax.nn.silu(causal_conv(_layer(4, 1, 2 * width), u))
        low, write, read = jnp.split(dense(_layer(2 * width, 48), u), 3, -1)
        frames = u, jax.nn.softplus(dense(_layer(16, 2 * width), low)), write, read
        return dense(_layer(2 * width, width), _scanned(step, jnp.zeros((2 * width, 16)), frames) * jax.nn.silu(gate))

    return fn, (width,)


def separable(width: int, taps: int, depth: int) -> Made:
    def fn(x: jax.Array) -> jax.Array:
        for k in range(depth):
            y = causal_conv(_layer(taps, 1, width), x, 2**k)
            x = x + jax.nn.elu(dense(draw(np.random.default_rng(k), width, width), y))
        return x

    return fn, (width,)


def vocoder(width: int) -> Made:
    def fn(x: jax.Array) -> jax.Array:
        x = causal_conv(_layer(7, 80, width), x)
        for stride in 5, 4, 3:
            n, layout = x.shape[1], ("NWC", "WIO", "NWC")
            kernel, padding = _layer(2 * stride, n, n // 2)["w"], [(2 * stride - 1, stride - 1)]
            x = lax.conv_general_dilated(x[None], kernel, [1], padding, [stride], None, layout)[0]
            for dilation in 1, 3:
                x = x + causal_conv(_layer(3, n // 2, n // 2), x + jnp.sin(x) ** 2, dilation)
        return jnp.tanh(causal_conv(_layer(7, x.shape[1], 1), x))

    return fn, (80,)


def video(side: int) -> Made:
    def fn(x: jax.Array) -> jax.Array:
        for width in 12, 20:
            kernel, padding = _layer(3, 3, 3, x.shape[-1], width)["w"], [(2, 0), (1, 1), (1, 1)]
            x = lax.conv_general_dilated(x[None], kernel, (1, 1, 1), padding, None, None, ("NTHWC", "THWIO", "NTHWC"))[
                0
            ]
            x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return x.mean((1, 2))

    return fn, (side, side, 3)


def local_attention(width: int, window: int) -> Made:
    def fn(x: jax.Array) -> jax.Array:
        normed = layer_norm({"w": 1.0, "b": 0.1}, x)
        q, k, v = dense(_layer(width, 3 * width), normed).reshape(len(x), 3, 4, -1).swapaxes(0, 1)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(window, 0))
        x = x + dense(_layer(width, width), y.reshape(x.shape))
        return x + dense(_layer(4 * width, width), jax.nn.gelu(dense(_layer(width, 4 * width), x)))

    return fn, (width,)


def experts(width: int, count: int) -> Made:
    def fn(x: jax.Array) -> jax.Array:
        scores, chosen = lax.top_k(dense(_layer(width, count), x), 2)
        return jnp.einsum("tk,td,tkde->te", jax.nn.softmax(scores), x, jnp.asarray(noise(count, width, width))[chosen])

    return fn, (width,)


def viterbi(states: int) -> Made:
    def step(best: jax.Array, scores: jax.Array) -> tuple:
        best = (best[:, None] + noise(states, states)).max(0) + scores
        return (best - best.max(),) * 2

    return functools.partial(_scanned, step, np.zeros(states, np.float32)), (states,)


MODELS: dict[str, Callable[[], Made]] = {
    "fir-31": lambda: fir(31),
    "fir-2047": lambda: fir(2047),
    "biquads": lambda: biquads(4),
    "biquads-6-channels": lambda: biquads(2, 6),
    "compressor": compressor,
    "median": lambda: running_median(9),
    "log-mel": lambda: log_mel(400),
    "spectral-gate": lambda: spectral_gate(2048),
    "lstm-20": lambda: lstm(20),
    "lstm-500": lambda: lstm(500),
    "diagonal-ssm": lambda: diagonal_state_space(96, 32),
    "selective-ssm": lambda: selective_state_space(192),
    "separable-7": lambda: separable(7, 5, 6),
    "separable-333": lambda: separable(333, 9, 4),
    "vocoder-24": lambda: vocoder(24),
    "vocoder-256": lambda: vocoder(256),
    "video": lambda: video(24),
    "attention-36": lambda: local_attention(36, 20),
    "attention-512": lambda: local_attention(512, 250),
    "experts": lambda: experts(64, 16),
    "viterbi": lambda: viterbi(50),
}
