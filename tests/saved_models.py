"""The models behind the files in `saved/`. A file is never written again, so its model must never change.

`python tests/saved_models.py ARCHIVE [NAME ...]` saves each model in mid-stream, in the installed pulsejax's format.
"""

import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pulsejax

LENGTH, SAVED_AT = 29, 15


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


X, WAVE = normal(LENGTH, 3), normal(LENGTH)
TOKENS = np.random.default_rng(0).integers(0, 16, LENGTH, np.int32)
VALID = np.arange(LENGTH) % 5 != 2


class Case(NamedTuple):
    fn: Any
    weights: tuple
    data: tuple
    options: dict

    def bind(self):
        in_axes = (None,) * len(self.weights) + (0,) * len(self.data)
        return pulsejax.pulsify(self.fn, in_axes=in_axes, **self.options).bind(*self.weights, *self.data)

    def cut(self, start, stop):
        return [x[start * len(x) // LENGTH : stop * len(x) // LENGTH] for x in self.data]


CASES = {}


def case(*data, weights=(), pulse=4, **options):
    def register(fn):
        CASES[fn.__name__] = Case(fn, weights, data or (X,), options | {"pulse": pulse})
        return fn

    return register


def dense(x, out=3, seed=0):
    return x @ (normal(x.shape[-1], out, seed=seed) / 2) + normal(1, out, seed=seed)


def conv(x, kernel, padding, stride=1, spread=1):
    return lax.conv_general_dilated(x[None], kernel, (stride,), [padding], (spread,), None, ("NWC", "WIO", "NWC"))[0]


def gaps(x):
    t = jnp.arange(len(x))
    return t[:, None] - t


def band(x, back, ahead=0):
    return (gaps(x) <= back) & (gaps(x) >= -ahead)


def scores(x):
    return dense(x, seed=1) @ dense(x, seed=2).T / 2


@case(WAVE, pulse=8)
def envelope(wave):
    return jnp.convolve(jnp.abs(wave), jnp.hanning(7), "same")[::4]


@case(weights=(normal(3, 3, 2), normal(4, 2, 2)))
def down_and_up(first, second, x):
    return conv(jnp.tanh(conv(x, first, (1, 1), stride=2) + 0.3), second, (2, 2), spread=2)


@case(WAVE)
def reflected_spectrum(wave):
    wave = jnp.pad(wave, 4, mode="reflect")
    frames = wave[2 * jnp.arange((len(wave) - 8) // 2 + 1)[:, None] + jnp.arange(8)]
    return jnp.abs(jnp.fft.rfft(frames * jnp.hanning(8)))


@case()
def overlap_add(x):
    places = 2 * jnp.arange(len(x))[:, None] + jnp.arange(3)
    return jnp.zeros(2 * len(x) + 1).at[places].add(x * jnp.hamming(3))


@case()
def max_pooling(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (5, 1), (2, 1), ((2, 2), (0, 0)))


@case(WAVE)
def long_echo(wave):
    return wave + 0.5 * jnp.pad(wave, (11, 0))[: len(wave)] + 0.25 * jnp.pad(wave, (3000, 0))[: len(wave)]


@case()
def centred_on_the_start(x):
    return x - x[:6].mean(0)


@case(X.astype(jnp.bfloat16))
def bfloat16_filter(x):
    return jnp.tanh(x[2:] - x[:-2]), jnp.cumsum(x, 0), x.sum(0)


@case(normal(2 * LENGTH), X, pulse=(8, 4))
def two_rates(wave, x):
    y = dense(wave.reshape(-1, 2)) + x
    return y[1:] * y[:-1], wave[3:] - wave[:-3]


@case(weights=({"input": normal(3, 3), "hidden": normal(3, 3, seed=1) / 2, "first": normal(3)},))
def recurrent_with_last_state(w, x):
    return lax.scan(lambda h, frame: (jnp.tanh(frame @ w["input"] + h @ w["hidden"]),) * 2, w["first"], x)


@case(WAVE)
def biquad(wave):
    def step(z, x):
        y = 0.0675 * x + z[0]
        return (0.135 * x + 1.143 * y + z[1], 0.0675 * x - 0.413 * y), y

    return lax.scan(step, (0.0, 0.0), wave)[1]


@case(WAVE)
def noise_from_a_key(wave):
    return lax.scan(lambda key, x: (jax.random.split(key)[0], x + jax.random.normal(key)), jax.random.key(0), wave)[1]


@case()
def running_sums(x):
    return jnp.cumsum(x, 0) / jnp.arange(1, len(x) + 1)[:, None], lax.cummax(x - 5), jnp.cumprod(1 + x / 9, 0)


@case(TOKENS)
def running_count(tokens):
    return jnp.cumsum(tokens), tokens[1:] != tokens[:-1]


@case()
def running_logsumexp(x):
    return lax.cumlogsumexp(x[1:] + x[:-1])


def linear_recurrence(x):
    return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (jax.nn.sigmoid(x), x))[1]


@case()
def associative_scan(x):
    return linear_recurrence(dense(x))


@case()
def associative_scan_under_vmap(x):
    return jax.vmap(linear_recurrence, 1, 1)(x[1:] - x[:-1])


@case()
def mean_and_max(x):
    h = conv(x, normal(3, 3, 2), (1, 1)) - 3
    return h.mean(0), h.max(0)


@case()
def variance(x):
    return (x + 10).var(0)


@case()
def softmax_pooling(x):
    return jax.nn.softmax(jnp.tanh(dense(x)) @ normal(3)) @ x


@case(X, VALID)
def masked_softmax_pooling(x, valid):
    return jax.nn.softmax(jnp.where(valid, x @ normal(3), -jnp.inf)) @ x


@case(X, VALID)
def masked_logsumexp(x, valid):
    return jax.nn.logsumexp(x, 0, where=valid[:, None])


@case()
def argmax_over_time(x):
    return x.argmax(0), x.argmin(0)


@case(TOKENS)
def histogram(tokens):
    return jnp.zeros(16).at[tokens].add(1.0)


@case(WAVE)
def onsets(wave):
    return pulsejax.nonzero(wave[1:] > wave[:-1] + 0.5)


@case(TOKENS, weights=(normal(16, 4),))
def embedding_with_sinusoids(table, tokens):
    angle = jnp.arange(len(tokens))[:, None] / 100.0 ** (jnp.arange(2) / 2)
    h = table[tokens] + jnp.concatenate([jnp.sin(angle), jnp.cos(angle)], 1)
    return h[1:] * h[:-1]


@case()
def fading_in(x):
    gain = jnp.minimum(jnp.arange(len(x)) / 20, 1)[:, None] * normal(3)
    return jnp.cumsum(x * gain, 0)


@case()
def prefix_of_tokens(x):
    h = jnp.concatenate([normal(5, 3), x])
    return (jax.nn.softmax(jnp.where(band(h, 6), scores(h), -jnp.inf)) @ h)[5:]


@case()
def window_with_look_ahead(x):
    return x + jax.nn.softmax(jnp.where(band(x, 5, 2), scores(x), -jnp.inf)) @ dense(x, seed=3)


@case()
def added_fill(x):
    return jax.nn.softmax(scores(x) + (1.0 - band(x, 4)) * -1e4) @ dense(x, seed=3)


@case(X, VALID)
def finite_fill_with_padding(x, valid):
    return jax.nn.softmax(jnp.where(band(x, 4) & valid, scores(x), -1e9)) @ x


@case()
def window_over_x_and_its_transpose(x):
    return jax.nn.softmax(jnp.where(band(x, 5), x @ x.T, -jnp.inf)) @ x


@case(max_length=32)
def cache_of_x_and_its_transpose(x):
    return jax.nn.softmax(jnp.where(gaps(x) >= 0, x @ x.T, -jnp.inf)) @ x


@case(weights=(normal(32, 3),), max_length=32, pulse=1)
def learned_positions(table, x):
    h = x + table[: len(x)]
    return jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), scores(h), -1e9)) @ dense(h, seed=3)


@case()
def alibi_with_a_sink(x):
    seen = band(x, 3) | ((jnp.arange(len(x)) < 2) & (gaps(x) >= 0))
    slopes = np.array([0.5, 0.25], np.float32)[:, None, None]
    return jax.nn.softmax(jnp.where(seen, scores(x) - slopes * gaps(x), -jnp.inf)).sum(0) @ x


@case()
def rotary_blocks(x):
    angle = jnp.arange(len(x))[:, None] * np.array([1.0, 0.1], np.float32)
    a, b = jnp.split(dense(x, 4), 2, 1)
    h = jnp.concatenate([a * jnp.cos(angle) - b * jnp.sin(angle), a * jnp.sin(angle) + b * jnp.cos(angle)], 1)
    block = jnp.arange(len(x)) // 4
    return jax.nn.softmax(jnp.where((block[:, None] - block) // 2 == 0, h @ h.T, -jnp.inf)) @ x


def write(archive, names):
    """Each model's stream after `SAVED_AT` frames, and how many frames of each output it had returned."""
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as files, tempfile.TemporaryDirectory() as folder:
        for name in names:
            stream = CASES[name].bind().stream()
            returned = jax.tree.leaves(stream.push(*CASES[name].cut(0, SAVED_AT)), is_leaf=lambda y: y is None)
            stream.save(Path(folder) / name)
            files.write(Path(folder) / name, f"{name}.npz")
            files.writestr(f"{name}.json", str([0 if y is None else len(y) for y in returned]))


if __name__ == "__main__":
    write(sys.argv[1], sys.argv[2:] or CASES)
