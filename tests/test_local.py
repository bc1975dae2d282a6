"""Convolution, pooling, data movement and recurrences: values, delays and state sizes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_streams
from jax import lax
from layers import conv, dense, normal, rnn, state_elements

from pulsejax import pulsify

X = normal(23, 4)


def pad(x, before, after, **options):
    return jnp.pad(x, ((before, after), (0, 0)), **options)


def stacked(x):
    h = conv(x, 5, (2, 2))
    return dense(h[: len(h) // 3 * 3].reshape(-1, 12))


def u_net(x):
    down = lax.reduce_window(conv(x), -jnp.inf, lax.max, (2, 1), (2, 1), "VALID")
    return conv(x) + jnp.repeat(conv(down, seed=4), 2, axis=0)


def layers_by_scan(x):
    def layer(h, gain):
        return lax.cond(gain > 0, lambda h: gain * conv(h), jnp.tanh, h), h[:, 0]

    return lax.scan(layer, x, jnp.array([0.5, -1.0, 2.0]))


def batch_folded_into_time(x):
    batch = jnp.stack([x, 2 * x])
    rows = jax.nn.relu(dense(batch.reshape(-1, 4), 6))
    return conv(rows.reshape(2, -1, 6).sum(0))


# name: (function, pulse, delay, frames of 4 channels that the state holds)
CASES = {
    "causal": (lambda x: conv(x, 5, (4, 0)), 4, 0, 4),
    "centred and dilated": (lambda x: conv(x, 3, (3, 3), dilation=3), 2, 3, 6),
    "valid and strided": (lambda x: conv(x, 7, (0, 0), stride=3), 6, 2, 6),
    "depthwise": (lambda x: conv(x, 4, (2, 1), groups=4), 3, 1, 3),
    "grouped": (lambda x: conv(x, 2, (1, 0), groups=2, out=6), 1, 0, 1),
    "transposed": (lambda x: conv(x, 6, (5, 2), spread=3), 2, 0, 1),
    "transposed, grouped, strided": (lambda x: conv(x, 5, (2, 3), 2, 2, spread=3, groups=2), 4, 3, None),
    "max pool": (lambda x: lax.reduce_window(x - 9, -jnp.inf, lax.max, (3, 2), (2, 1), ((1, 1), (0, 1))), 4, 0, 1),
    "reflect": (lambda x: conv(pad(x, 3, 3, mode="reflect"), 7, (0, 0)), 4, 3, None),
    "edge": (lambda x: conv(pad(x, 2, 1, mode="edge"), 4, (0, 0)), 4, 1, 4),
    "non-zero padding after a log": (lambda x: conv(pad(jnp.log(x * x), 1, 1, constant_values=2), 3, (0, 0)), 4, 1, 2),
    "interior padding": (lambda x: lax.pad(x, 1.0, ((1, -1, 2), (0, 0, 0))), 2, 2, None),
    "slices": (lambda x: (x[3:] - x[:-3])[1::2], 4, 2, None),
    "prefix that needs no input": (lambda x: rnn(jnp.concatenate([normal(6, 4), x]))[6:], 4, 0, None),
    "suffix": (lambda x: jnp.concatenate([x, 2 * x[-1:] - x[-2:-1]]), 4, 0, 2),
    "stacking after a delay": (stacked, 6, 1, None),
    "three rates": (u_net, 4, 4, None),
    "scan between convolutions": (lambda x: conv(rnn(conv(x, 5, (2, 2)))), 4, 3, 7),
    "scan from the first frame": (lambda x: lax.scan(lambda m, f: (0.9 * m + f,) * 2, x[0], x)[1], 1, 0, 2),
    "cumulative": (lambda x: jnp.cumsum(conv(x), 0) + lax.cummax(x - 9, 0) + lax.cumlogsumexp(x, 0), 3, 1, None),
    "scan over layers": (layers_by_scan, 4, (3, 2), None),
    "batch folded into time": (batch_folded_into_time, 4, 1, 3),
    "within a frame": (lambda x: jnp.abs(jnp.fft.rfft(jnp.sort(x))) * lax.top_k(x, 3)[0], 5, 0, 0),
    "shift by roll": (lambda x: jnp.where(jnp.arange(len(x))[:, None] > 0, jnp.roll(x, 1, 0), 0), 4, 0, None),
    "fade out": (lambda x: x.at[-3:].multiply(normal(3, 1)), 4, 3, 3),
    "reversed twice": (lambda x: x[::-1][2:][::-1], 4, 2, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_streams(name):
    fn, pulse, delay, frames = CASES[name]
    model = assert_streams(fn, normal(24, 4), pulse=pulse)
    assert model.delay == delay
    assert frames is None or state_elements(model) == 4 * frames


def test_two_dimensional_convolution_with_time_last():
    keys = jax.random.split(jax.random.key(0))
    down = eqx.nn.Conv2d(2, 3, 3, stride=2, padding=1, key=keys[0])
    up = eqx.nn.ConvTranspose2d(3, 2, 4, stride=2, padding=1, key=keys[1])
    model = assert_streams(eqx.nn.Sequential([down, up]), normal(2, 6, 17), pulse=4, in_axes=-1)
    assert (model.out_axes, model.out_pulse, model.delay) == (2, 4, 1)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "float16", "complex64"])
def test_every_dtype(dtype):
    x = jnp.asarray(np.round(abs(X) * 2)).astype(dtype)
    assert_streams(lambda x: jnp.where(x[1:] == x[:-1], pad(x, 2, 0)[1:-2], x[1:]), x, pulse=4, lengths=[14])


def test_loops_and_solves_within_a_frame():
    def frame(v):
        halved = lax.while_loop(lambda v: abs(v).max() > 0.3, lambda v: v / 2, v)
        return jnp.linalg.solve(3 * jnp.eye(4) + jnp.outer(v, v), halved)

    assert assert_streams(jax.vmap(frame), X, pulse=4, lengths=[11]).delay == 0


def test_strict_promotion_and_64_bits():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_streams(lambda x: jnp.cumsum(conv(pad(x, 2, 2, mode="reflect")), 0), X, pulse=4, lengths=[13])
    with jax.enable_x64():
        y = pulsify(lambda x: jnp.cumsum(x[jnp.maximum(jnp.arange(len(x)) - 2, 0)], 0), 4)(X.astype(float))
    assert y.dtype == np.float64
    np.testing.assert_allclose(y, np.cumsum(X.astype(float)[np.maximum(np.arange(23) - 2, 0)], 0), atol=1e-12)


@pytest.mark.parametrize(
    "gain",
    [
        lambda rows: jnp.where(jnp.arange(rows)[:, None] < 3, jnp.arange(4.0), -2),
        lambda rows: jnp.arange(rows)[:, None],
        lambda rows: jnp.pad(jnp.ones((2, 4)), ((0, rows - 2), (0, 0)), constant_values=3),
    ],
)
def test_positions_in_a_folded_batch_count_row_after_row(gain):
    def fn(x):
        rows = jnp.stack([x, -x]).reshape(-1, 4)
        return (rows * gain(len(rows))).reshape(2, -1, 4)[0]

    assert_streams(fn, normal(21, 4), pulse=4, lengths=[21])
