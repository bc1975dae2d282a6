"""Layers that move, window, scan or attend along time: one family for each kind of rule."""

import dataclasses
import math
import types
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pulsejax

WIDTH = 2  # every layer takes and gives [time, WIDTH]
THRESHOLD = 0.137  # far from the zeros that padding makes, so that rounding flips no comparison
STREAMABLE, UNSTREAMABLE, SUMMARIES = [], [], []


@dataclasses.dataclass
class Layer:
    """A call's source, in which `{}` is the input.

    `rate` gives output frames per input frame, and `block` the input frames that a pulse must be a multiple of.
    """

    source: str
    rate: Fraction = Fraction(1)
    block: int = 1


@dataclasses.dataclass
class Family:
    fn: Callable
    choices: dict
    rate: Callable
    block: Callable

    def draw(self, rng):
        settings = {name: rng.choice(options) for name, options in self.choices.items()}
        named = types.SimpleNamespace(**settings)
        rate, keywords = Fraction(self.rate(named)), "".join(f", {k}={v!r}" for k, v in settings.items())
        return Layer(f"{self.fn.__name__}({{}}{keywords})", rate, math.lcm(self.block(named), rate.denominator))


def family(among=STREAMABLE, rate=lambda s: 1, block=lambda s: 1, **choices):
    def register(fn):
        among.append(Family(fn, choices, rate, block))
        return fn

    return register


def join(a, b):
    n = min(len(a), len(b))
    return a[:n] * 0.7 - b[:n, ::-1] * 0.6


def weight(*shape):
    return np.random.default_rng(shape).uniform(-0.8, 0.8, shape).astype(np.float32)


@family(kind=["dense", "norm", "sort", "vmap", "cond", "codebook"])
def per_frame(x, kind):
    if kind == "dense":
        return jax.nn.gelu(x @ weight(WIDTH, WIDTH) + 0.3)
    if kind == "norm":
        return x * lax.rsqrt(jnp.mean(x**2, axis=1, keepdims=True) + 0.5) + 0.2
    if kind == "sort":
        return jnp.sort(x + weight(WIDTH), axis=1)
    if kind == "vmap":
        return jax.vmap(jax.checkpoint(lambda frame: jnp.cos(frame.cumsum())))(x)
    if kind == "cond":
        return lax.cond(jnp.sum(weight(3)) > 0, jnp.cos, lambda x: x + 1, x)
    return x + jnp.asarray(weight(WIDTH + 1, WIDTH))[jnp.sum(x > THRESHOLD, axis=1)]


@family(
    rate=lambda s: Fraction(s.up, s.stride),
    kernel=range(1, 5),
    stride=[1, 1, 1, 2, 3],
    dilation=[1, 1, 2, 3],
    up=[1, 1, 1, 2, 3],
    before=range(-1, 5),
    after=range(-1, 4),
    groups=[1, WIDTH],
)
def convolution(x, kernel, stride, dilation, up, before, after, groups):
    taps, layout = weight(kernel, WIDTH // groups, WIDTH).astype(x.dtype), ("NWC", "WIO", "NWC")
    y = lax.conv_general_dilated(x[None], taps, (stride,), [(before, after)], (up,), (dilation,), layout, groups)
    return y[0] + 0.25


@family(kernel=range(2, 5), padding=["SAME", "VALID"])
def convolution_2d(x, kernel, padding):
    image = jnp.pad(x, ((0, 0), (0, padding == "VALID")))
    return lax.conv(image[None, None], weight(1, 1, kernel, 2).astype(x.dtype), (1, 1), padding)[0, 0] - 0.2


@family(
    rate=lambda s: Fraction(1, s.stride),
    size=range(2, 5),
    stride=[1, 1, 2, 3],
    before=range(2),
    after=range(2),
    kind=["max", "min", "sum"],
)
def pooling(x, size, stride, before, after, kind):
    start, combine = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min), "sum": (0.0, lax.add)}[kind]
    return lax.reduce_window(x, start, combine, (size, 1), (stride, 1), [(before, after), (0, 0)])


@family(before=range(4), after=range(4), mode=["constant", "edge", "reflect", "symmetric"])
def pad(x, before, after, mode):
    return jnp.pad(x, ((before, after), (0, 0)), mode, **({"constant_values": 0.4} if mode == "constant" else {}))


@family(rate=lambda s: Fraction(1, s.step), start=range(5), stop=[None, None, -1, -3], step=[1, 1, 2, 3])
def sliced(x, start, stop, step):
    return x[start:stop:step]


@family(before=["none", "tokens", "first"], after=["none", "tokens", "last"], size=range(1, 4))
def concatenate(x, before, after, size):
    pieces = {"none": x[:0], "tokens": weight(size, WIDTH), "first": 2 * x[:size], "last": -x[-size:]}
    return jnp.concatenate([pieces[before], x, pieces[after]])


@family(size=range(1, 6))
def subtract_first_frames(x, size):
    return x - 0.5 * x[:size].sum(0)


@family(rate=lambda s: s.times, times=[2, 3], kind=["repeat", "shuffle", "gather", "stuff"])
def upsample(x, times, kind):
    if kind == "repeat":
        return jnp.repeat(x, times, axis=0)
    if kind == "shuffle":
        return (x @ weight(WIDTH, times * WIDTH) + 0.1).reshape(-1, WIDTH)
    if kind == "gather":
        return x[jnp.arange(times * len(x)) // times]
    return jnp.full((times * len(x), WIDTH), 0.3).at[1::times].set(x)


@family(
    rate=lambda s: Fraction(*s.ratio),
    ratio=[(2, 5), (3, 8), (5, 3), (7, 5), (3, 2)],
    slack=range(4),
    kind=["hold", "numpy", "filter", "interp", "search"],
)
def resample(x, ratio, slack, kind):
    up, down = ratio
    count = (len(x) * up + slack % down) // down
    if kind == "filter":
        return convolution(x, 7, down, 1, up, 3, 3 + slack, 1)
    if kind in ("hold", "numpy"):
        return x[(np if kind == "numpy" else jnp).arange(count) * down // up]
    if kind == "search":
        return x[jnp.searchsorted(jnp.arange(len(x)) * up, jnp.arange(count) * down, "right") - 1]
    times = jnp.arange(count) * (down / up) - slack / 2
    return jax.vmap(lambda channel: jnp.interp(times, jnp.arange(len(x)), channel), 1, 1)(x)


@family(block=lambda s: s.size, size=[2, 3, 4], before=range(3), mode=["reflect", "symmetric", "edge"])
def pad_to_a_multiple(x, size, before, mode):
    return jnp.pad(x, ((before, -len(x) % size), (0, 0)), mode)


@family(kind=["normal", "dropout", "integers", "fold_in", "split", "rows"])
def noise(x, kind):
    key, per_frame = jax.random.key(5), jax.vmap(lambda key: jax.random.uniform(key, (WIDTH,)))
    draws = {
        "normal": lambda: jax.random.normal(key, x.shape),
        "dropout": lambda: jax.random.bernoulli(key, 0.7, x.shape) * x,
        "integers": lambda: jax.random.randint(key, x.shape, -2, 3),
        "fold_in": lambda: per_frame(jax.vmap(lambda t: jax.random.fold_in(key, t // 2))(jnp.arange(len(x)))),
        "split": lambda: per_frame(jax.random.split(key, len(x) + 1)[1:]),
        "rows": lambda: jax.vmap(lambda key: jax.random.uniform(key, (len(x),)))(jax.random.split(key, WIDTH)).T,
    }
    return x + draws[kind]()


@family(kind=["own", "fixed"])
def kernel_per_frame(x, kind):
    return jax.vmap(lambda frame: jnp.convolve(jnp.cos(frame) if kind == "own" else weight(3), frame)[1:3])(x)


@family(kind=["convolution", "pooling", "scan", "flat", "opening"])
def time_in_the_batch(x, kind):
    rows = jnp.stack([x, jnp.cos(x)]).reshape(2 * len(x), 1, WIDTH)
    if kind == "convolution":
        rows = lax.conv(rows, weight(1, 1, 3).astype(rows.dtype), (1,), "SAME")
    elif kind == "flat":
        rows = jnp.tanh(rows.reshape(2, len(x), WIDTH).reshape(-1, 1) @ weight(1, 3) + 0.2).sum(1)
    elif kind == "opening":
        gains = jnp.where(jnp.arange(len(rows))[:, None, None] < 3, weight(WIDTH), 0.5)
        return (rows * gains).reshape(2, len(x), WIDTH)[0]
    elif kind == "pooling":
        rows = lax.reduce_window(rows, -np.inf, lax.max, (1, 1, 2), (1, 1, 1), "SAME")
    else:
        rows = lax.scan(lambda h, v: (jnp.tanh(h - v),) * 2, jnp.ones_like(rows[:, 0, 0]), rows[:, 0].T)[1].T
    return jnp.subtract(*rows.reshape(2, len(x), WIDTH))


@family(hop=[1, 2, 3], size=[3, 4, 6])
def envelope(x, hop, size):
    places, total = hop * np.arange(len(x) // hop + 1)[:, None] + np.arange(size), np.ones(len(x) + size, np.float32)
    np.add.at(total, places, np.broadcast_to(abs(weight(size)), places.shape))
    return jnp.pad(x, ((0, size), (0, 0)), constant_values=0.4) / total[:, None]


def _blocks(x, size, tail):
    whole = x[: len(x) // size * size] if tail == "trim" else jnp.pad(x, ((0, -len(x) % size), (0, 0)))
    return whole.reshape(len(whole) // size, size, WIDTH)


@family(rate=lambda s: Fraction(1, s.size), size=[2, 3, 4], tail=["trim", "pad"])
def stack_frames(x, size, tail):
    return jnp.einsum("tkc,kcd->td", _blocks(x, size, tail), weight(size, WIDTH, WIDTH)) + 0.1


@family(block=lambda s: s.size, size=[2, 3, 4], tail=["trim", "pad"])
def reverse_blocks(x, size, tail):
    return _blocks(x, size, tail)[:, ::-1].reshape(-1, WIDTH) + 0.1


@family(start=["constant", "first"], counts=[False, True])
def recurrence(x, start, counts):
    def step(h, inputs):
        frame, t = inputs
        h = jnp.tanh(h @ weight(WIDTH, WIDTH) + frame + (t % 3 * 0.2 if counts else 0.2))
        return h, h

    return lax.scan(step, x[0] if start == "first" else jnp.ones(WIDTH), (x, jnp.arange(len(x))))[1]


@family(kind=["sum", "max", "min", "logsumexp", "mean", "associative"])
def cumulative(x, kind):
    if kind == "mean":
        return jnp.cumsum(x, axis=0) / jnp.arange(1, len(x) + 1)[:, None]
    if kind == "associative":
        return lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (0.8 * jnp.cos(x), x))[1]
    return jnp.sin(getattr(lax, f"cum{kind}")(0.2 * x, axis=0)) + 0.3 * x


@family(rate=lambda s: Fraction(1, s.hop), hop=[1, 1, 2], size=range(1, 4), shift=range(-3, 3), mode=["clip", "fill"])
def gather(x, hop, size, shift, mode):
    index = jnp.arange(0, len(x), hop)[:, None] + jnp.arange(size) + shift
    frames = x.at[index].get(mode=mode, fill_value=0.5 if mode == "fill" else None, wrap_negative_indices=False)
    return jnp.einsum("tkc,k->tc", frames, weight(size))


@family(rate=lambda s: s.hop, hop=[1, 1, 2], size=range(1, 5), extra=range(4), kind=["add", "max"])
def scatter(x, hop, size, extra, kind):
    index = hop * jnp.arange(len(x))[:, None] + jnp.arange(size)
    target = jnp.full((hop * len(x) + extra, WIDTH), -0.2).at[index]
    return getattr(target, kind)(x[:, None] * weight(size, 1), mode="drop")


@family(block=lambda s: s.hop, hop=[1, 2], overlaps=[2, 3, 4], margin=range(5))
def overlap_add_by_reshape(x, hop, overlaps, margin):
    count = (len(x) + 2 * margin) // hop - overlaps + 1
    index = hop * (jnp.arange(overlaps)[:, None, None] + jnp.arange(count)[:, None]) + jnp.arange(hop)
    parts = jnp.tanh(jnp.pad(x, ((margin, margin), (0, 0)))[index] + weight(overlaps, 1, hop, 1))
    # Rows read back one frame shorter than they were written, so each starts a frame later than the last.
    flat = jnp.pad(parts, ((0, 0), (0, overlaps), (0, 0), (0, 0))).reshape(-1, WIDTH)
    return flat[: -overlaps * hop].reshape(overlaps, -1, WIDTH).sum(0)[margin:]


@family(place=["first", "last", "shifted", "alternate"], size=range(1, 4))
def update(x, place, size):
    if place == "shifted":
        # The product keeps the updates apart from x. Under jit, XLA before JAX 0.12 reads them after overwriting them.
        return x.at[size:].add(x[:-size] @ np.full((WIDTH, WIDTH), -0.3, np.float32))
    return x.at[{"first": slice(size), "last": slice(-size, None), "alternate": slice(size, None, 2)}[place]].set(0.6)


@family(back=range(1, 5), ahead=range(3))
def delay_line(x, back, ahead):
    lag = jnp.clip((3 * x[:, 0] + THRESHOLD).astype(int), -ahead, back)
    return x[jnp.clip(jnp.arange(len(x)) - lag, 0, len(x) - 1)]


@family(kind=["sinusoid", "cycle", "warm_up", "ending"], size=range(2, 6))
def position(x, kind, size):
    t = jnp.arange(len(x))[:, None]
    if kind == "sinusoid":
        return x + jnp.sin(t * weight(WIDTH) / size)
    return jnp.where({"cycle": t % size == 1, "warm_up": t < size, "ending": t >= len(x) - size}[kind], 0.5 - x, x)


def _visible(length, mask, back, ahead, chunk):
    i, j = jnp.arange(length)[:, None], jnp.arange(length)
    sliding = (i - j <= back) & (j - i <= ahead)
    chunks_back = (i + ahead) // chunk - (j + ahead) // chunk
    return {
        "sliding": sliding,
        "chunk": (chunks_back >= 0) & (chunks_back <= back // 2),
        "sinks": sliding | ((j <= ahead) & (j <= i)),
        "dilated": sliding & ((i - j) % chunk == 0),
    }[mask]


def _attend(x, visible, spelling="where", bias=0.0):
    q = jnp.tanh(x @ weight(WIDTH, WIDTH) + 0.2)
    scores, values = q @ jnp.cos(x).T + bias, x + 0.3
    if spelling == "linear":
        return 0.3 * (scores * visible) @ values
    if spelling == "keys_first":
        return jax.nn.softmax(scores.T, axis=0, where=visible.T).T @ values
    masked = scores + (1.0 - visible) * -1e9 if spelling == "additive" else jnp.where(visible, scores, -jnp.inf)
    return jax.nn.softmax(masked) @ values


@family(
    block=lambda s: s.chunk if s.mask == "chunk" else 1,
    mask=["sliding", "sliding", "chunk", "sinks", "dilated"],
    back=range(7),
    ahead=range(3),
    chunk=[2, 3, 4],
    spelling=["where", "additive", "keys_first", "linear"],
    bias=["none", "alibi", "clipped", "padding"],
)
def attention(x, mask, back, ahead, chunk, spelling, bias):
    visible, lag = _visible(len(x), mask, back, ahead, chunk), jnp.arange(len(x))[:, None] - jnp.arange(len(x))
    if bias == "padding":
        visible &= (x[:, 0] > -THRESHOLD) | (lag == 0)
    biases = {"alibi": -0.05 * abs(lag), "clipped": jnp.asarray(weight(5))[jnp.clip(lag, -2, 2) + 2]}
    return _attend(x, visible, spelling, biases.get(bias, 0.0))


@family(
    block=lambda s: s.chunk if s.mask == "chunk" else 1,
    mask=["sliding", "chunk"],
    back=range(6),
    ahead=range(3),
    chunk=[2, 4],
    spelling=["pad", "square", "diag_gather"],
)
def skewed_attention(x, mask, back, ahead, chunk, spelling):
    n, visible = len(x), _visible(len(x), mask, back, ahead, chunk)
    distance = jnp.arange(n - 1, -1 if spelling == "square" else -n, -1)
    by_distance = jnp.tanh(x) @ jnp.sin(distance[:, None] * weight(WIDTH)).T
    if spelling == "diag_gather":
        return _attend(x, visible, bias=pulsejax.diag_gather(by_distance, n - 1, n))
    bias = jnp.pad(by_distance, ((0, 0), (1, 0))).reshape(-1, n)[1:].reshape(n, -1)[:, :n]
    return _attend(x, jnp.tril(visible) if spelling == "square" else visible, bias=bias)


@family(
    block=lambda s: s.chunk, chunk=[2, 4], ahead=range(3), stop=[None, -1], spelling=["where", "keys_first", "linear"]
)
def attention_to_copies(x, chunk, ahead, stop, spelling):
    """Each chunk also sees a copy of a later frame, and the copies come first."""
    copies, body = x[chunk - 1 + ahead :: chunk], x[:stop]
    segment = jnp.concatenate([jnp.arange(len(copies)), jnp.arange(len(body)) // chunk])
    earlier = (segment[:, None] - 1 == segment) & (jnp.arange(len(segment)) >= len(copies))
    return _attend(jnp.concatenate([copies, body]), (segment[:, None] == segment) | earlier, spelling)[len(copies) :]


def causal_attention(x):
    return _attend(x, jnp.tri(len(x), dtype=bool))


_WHOLE_SEQUENCE = {
    "centre": lambda x: x - x.mean(0),
    "peak": lambda x: x / (1 + abs(x).max()),
    "reverse": lambda x: x[::-1],
    "roll": lambda x: x + jnp.roll(x, 1, axis=0),
    "sort": lambda x: jnp.sort(x, axis=0),
    "fft": lambda x: jnp.fft.fft(x, axis=0).real,
    "length": lambda x: x / len(x),
    "last": lambda x: x + x[-1],
    "suffix": lambda x: lax.cumsum(x, reverse=True),
    "backward": lambda x: lax.scan(lambda h, v: (0.9 * h + v,) * 2, jnp.ones(WIDTH), x, reverse=True)[1],
    "unmasked": lambda x: _attend(x, jnp.array(True)),
    "anticausal": lambda x: _attend(x, jnp.tri(len(x), dtype=bool).T),
    "late_mask": lambda x: jnp.tril(jax.nn.softmax(x @ x.T)) @ x,
    "unbounded_cache": causal_attention,
    "unbounded_delay": lambda x: x[jnp.arange(len(x)) // 2],
    "free_index": lambda x: x[(9 * x[:, 0]).astype(int)],
}


@family(among=UNSTREAMABLE, kind=list(_WHOLE_SEQUENCE))
def whole_sequence(x, kind):
    return _WHOLE_SEQUENCE[kind](x)


_SUMMARIES = {
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.max(0, initial=-9.0),
    "variance": lambda x: x.var(0),
    "pooled": lambda x: jax.nn.softmax(x[:, 0]) @ x,
    "gram": lambda x: x.T @ x / len(x),
    "ends": lambda x: x[0] - x[-1],
    "complex variance": lambda x: (x[:, 0] + 1j * x[:, 1]).var(),
    "count": lambda x: jnp.sum(x > THRESHOLD),
    "state": lambda x: lax.scan(lambda h, v: (jnp.tanh(0.5 * h + v), None), jnp.ones(WIDTH), x)[0],
}


@family(among=SUMMARIES, kind=list(_SUMMARIES), with_frames=[False, True])
def summary(x, kind, with_frames):
    return (_SUMMARIES[kind](x), x) if with_frames else _SUMMARIES[kind](x)
