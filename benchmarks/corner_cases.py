"""One small function for each kind of operation that streams, at any width and in either layout."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.models import attention
from benchmarks.models.layers import noise

BINS = 16  # the second spatial axis of 2-D cases


@dataclasses.dataclass
class Case:
    """`fn(weights, x)`, where one frame of `x` has the shape `frame` and time goes in at `axis`."""

    name: str
    fn: Callable[[Any, jax.Array], jax.Array]
    frame: tuple[int, ...]
    weights: Any = ()
    axis: int = 0
    hop: int = 1  # input frames in the least pulse
    keys: int | None = None  # for attention: how many a query sees, on average
    max_length: int | None = None

    def shape(self, frames: int) -> tuple[int, ...]:
        return (*self.frame[: self.axis], frames, *self.frame[self.axis :])


def kernel(*shape: int) -> np.ndarray:
    return noise(*shape, seed=2) / np.float32(np.prod(shape[:-1]) ** 0.5)


def both_layouts(
    name: str, fn: Callable[..., jax.Array], width: int, weights: Any = (), hop: int = 1
) -> Iterator[Case]:
    """`fn(weights, x, t)` has time on axis `t` and channels on the other."""
    for t, layout in enumerate(("channels last", "channels first")):
        yield Case(f"{name}, {layout}", functools.partial(fn, t=t), (width,), weights, t, hop)


def along(t: int, time: Any, channels: Any) -> tuple[Any, Any]:
    return (channels, time) if t else (time, channels)


def pointwise(width: int) -> Iterator[Case]:
    yield Case("gelu", lambda _, x: jax.nn.gelu(x), (width,))
    yield from both_layouts("normalise", lambda _, x, t: jax.nn.standardize(x, 1 - t), width)
    yield from both_layouts("softmax", lambda _, x, t: jax.nn.softmax(x, 1 - t), width)
    yield Case("sort", lambda _, x: jnp.sort(x), (width,))


def contract(width: int) -> Iterator[Case]:
    yield from both_layouts("dense", lambda w, x, t: w.T @ x if t else x @ w, width, kernel(width, 4 * width))
    layers = lambda w, x: lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, w)[0]
    yield Case("scan over 8 layers", layers, (width,), np.stack([kernel(width, width)] * 8))


def convolution(width: int) -> Iterator[Case]:
    def conv(w: jax.Array, x: jax.Array, t: int, stride: int = 1, dilation: int = 1, up: int = 1) -> jax.Array:
        layout, reach = "NCW" if t else "NWC", (len(w) - 1) * dilation
        padding = [(reach - stride + 1, up - 1)]
        return lax.conv_general_dilated(
            x[None], w, [stride], padding, [up], [dilation], (layout, "WIO", layout), width // w.shape[1]
        )[0]

    def conv2d(w: jax.Array, x: jax.Array, layout: str) -> jax.Array:
        return lax.conv_general_dilated(x[None], w, (1, 1), [(2, 0), (1, 1)], None, None, (layout, "HWIO", layout))[0]

    yield from both_layouts("3 taps", conv, width, kernel(3, width, width))
    yield from both_layouts("dilated by 64", functools.partial(conv, dilation=64), width, kernel(3, width, width))
    yield from both_layouts("stride 4", functools.partial(conv, stride=4), width, kernel(8, width, width), hop=4)
    yield from both_layouts("transposed by 4", functools.partial(conv, up=4), width, kernel(8, width, width))
    yield from both_layouts("depthwise, 31 taps", conv, width, kernel(31, 1, width))
    yield from both_layouts("4 groups", conv, width, kernel(3, width // 4, width))
    channels = width // 4
    square = kernel(3, 3, channels, channels)
    yield Case("2-D, channels last", functools.partial(conv2d, layout="NHWC"), (BINS, channels), square)
    yield Case("2-D, channels first", functools.partial(conv2d, layout="NCHW"), (channels, BINS), square, axis=1)


def pooling(width: int) -> Iterator[Case]:
    def pool(_: Any, x: jax.Array, t: int, start: float, combine: Any, size: int) -> jax.Array:
        return lax.reduce_window(x, start, combine, along(t, size, 1), (1, 1), along(t, (size - 1, 0), (0, 0)))

    yield from both_layouts("max of 4", functools.partial(pool, start=-np.inf, combine=lax.max, size=4), width)
    yield from both_layouts("sum of 512", functools.partial(pool, start=0.0, combine=lax.add, size=512), width)


def movement(width: int) -> Iterator[Case]:
    def echo(_: Any, x: jax.Array, t: int) -> jax.Array:
        return x + lax.slice_in_dim(jnp.pad(x, along(t, (4096, 0), (0, 0))), 0, x.shape[t], axis=t)

    yield from both_layouts("delay of 4,096", echo, width)
    yield from both_layouts("repeat", lambda _, x, t: jnp.repeat(x, 4, t), width)
    yield Case("edge padding", lambda _, x: jnp.diff(jnp.pad(x, ((1, 0), (0, 0)), "edge"), axis=0), (width,))
    yield Case("stack frames", lambda _, x: x[: len(x) // 4 * 4].reshape(-1, 4 * width), (width,), hop=4)


def spectral(width: int) -> Iterator[Case]:
    hop, size = width // 2, 2 * width
    indices = lambda count: hop * jnp.arange(count)[:, None] + jnp.arange(size)

    def stft(window: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.abs(jnp.fft.rfft(window * jnp.pad(x, (size - hop, 0))[indices(len(x) // hop)]))

    def overlap_add(window: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.zeros(hop * len(x) + size - hop).at[indices(len(x))].add(window * jnp.fft.irfft(x))

    window = np.hanning(size).astype(np.float32)
    yield Case("framing and FFT", stft, (), window, hop=hop)
    yield Case("inverse FFT and overlap-add", overlap_add, (width + 1,), window)


def recurrent(width: int) -> Iterator[Case]:
    def scanned(cell: Callable[..., jax.Array]) -> Callable[[Any, jax.Array], jax.Array]:
        return lambda w, x: lax.scan(lambda h, frame: (cell(w, h, frame),) * 2, jnp.zeros(width), x)[1]

    def linear(_: Any, x: jax.Array) -> jax.Array:
        combine = lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])
        return lax.associative_scan(combine, (jax.nn.sigmoid(x), x))[1]

    rnn = scanned(lambda w, h, frame: jnp.tanh(frame @ w[0] + h @ w[1]))
    yield Case("RNN", rnn, (width,), (kernel(width, width), 0.5 * kernel(width, width).T))
    yield Case("one-pole filter", scanned(lambda _, h, frame: 0.9 * h + frame), (width,))
    yield Case("associative scan", linear, (width,))
    yield from both_layouts("cumsum", lambda _, x, t: jnp.cumsum(x, t), width)


def attending(width: int) -> Iterator[Case]:
    def case(name: str, keys: int, window: int | None, chunk: int = 1, max_length: int | None = None) -> Case:
        fn = functools.partial(attention.offline, window=window, chunk=chunk)
        return Case(name, fn, (width,), attention.weights(width), hop=chunk, keys=keys, max_length=max_length)

    yield case("window of 64", 64, 64)
    yield case("window of 2,048", 2048, 2048)
    yield case("16 chunks of 4", 64, 64, chunk=4)
    yield case("KV cache of 4,096, from empty to full", 2048, None, max_length=4096)


def positions(width: int) -> Iterator[Case]:
    rates = (10_000.0 ** -np.linspace(0, 1, width)).astype(np.float32)
    yield Case("sinusoids", lambda w, x: x + jnp.sin(jnp.arange(len(x))[:, None] * w), (width,), rates)
    yield Case("running mean", lambda _, x: jnp.cumsum(x, 0) / jnp.arange(1, len(x) + 1)[:, None], (width,))


def summary(width: int) -> Iterator[Case]:
    yield from both_layouts("mean over time", lambda _, x, t: x.mean(t), width)


FAMILIES = {
    "pointwise": pointwise,
    "contract": contract,
    "convolution": convolution,
    "pooling": pooling,
    "movement": movement,
    "spectral": spectral,
    "recurrent": recurrent,
    "attention": attending,
    "positions": positions,
    "summary": summary,
}
