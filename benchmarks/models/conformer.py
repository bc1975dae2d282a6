"""A Conformer encoder with chunked attention and relative positions, over the full [T, T] matrix."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.layers import Weights, causal_conv, dense, draw, layer_norm, noise

PULSE, LAYERS = 8, 12
INPUTS, WIDTH, HEADS, HEAD_SIZE, CONTEXT, TAPS = 80, 256, 4, 64, 64, 15


def weights(layers: int = LAYERS) -> Weights:
    rng = np.random.default_rng(0)
    small = lambda *shape: 0.1 * rng.standard_normal(shape, np.float32)
    norm = lambda: {"w": 1 + small(WIDTH), "b": small(WIDTH)}
    expansion = lambda: {"norm": norm(), "up": draw(rng, WIDTH, 4 * WIDTH), "down": draw(rng, 4 * WIDTH, WIDTH)}

    def layer() -> Weights:
        return {
            "first": expansion(),
            "attention": {
                "norm": norm(),
                **{name: draw(rng, WIDTH, WIDTH) for name in ("query", "key", "value", "output")},
                "distance": draw(rng, WIDTH, WIDTH)["w"],
                "content_bias": small(HEADS, HEAD_SIZE),
                "distance_bias": small(HEADS, HEAD_SIZE),
            },
            "convolution": {
                "norm": norm(),
                "up": draw(rng, WIDTH, 2 * WIDTH),
                "depthwise": draw(rng, TAPS, 1, WIDTH),
                "inner_norm": norm(),
                "down": draw(rng, WIDTH, WIDTH),
            },
            "second": expansion(),
            "norm": norm(),
        }

    return {"input": draw(rng, INPUTS, WIDTH), "layers": [layer() for _ in range(layers)]}


def example(frames: int, seed: int = 1) -> np.ndarray:
    return noise(frames, INPUTS, seed=seed)


def offline(weights: Weights, x: jax.Array, context: int = CONTEXT) -> jax.Array:
    """A frame sees its own chunk of `PULSE` frames, and `context` frames before that."""
    chunks = jnp.arange(len(x)) // PULSE
    chunks_back = chunks[:, None] - chunks
    visible = (chunks_back >= 0) & (chunks_back <= context // PULSE)
    positions = sinusoids(jnp.arange(len(x) - 1, -len(x), -1))
    x = dense(weights["input"], x)
    for layer in weights["layers"]:
        x = x + 0.5 * feed_forward(layer["first"], x)
        x = x + attention(layer["attention"], x, positions, visible)
        x = x + convolution(layer["convolution"], x)
        x = layer_norm(layer["norm"], x + 0.5 * feed_forward(layer["second"], x))
    return x


def sinusoids(distances: jax.Array) -> jax.Array:
    angles = distances[:, None] * 10_000.0 ** (-jnp.arange(0, WIDTH, 2) / WIDTH)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


def feed_forward(block: Weights, x: jax.Array) -> jax.Array:
    return dense(block["down"], jax.nn.silu(dense(block["up"], layer_norm(block["norm"], x))))


def attention(block: Weights, x: jax.Array, positions: jax.Array, visible: jax.Array) -> jax.Array:
    x = layer_norm(block["norm"], x)
    q, k, v = (dense(block[name], x).reshape(-1, HEADS, HEAD_SIZE) for name in ("query", "key", "value"))
    distances = (positions @ block["distance"]).reshape(-1, HEADS, HEAD_SIZE)
    by_content = jnp.einsum("qhd,khd->hqk", q + block["content_bias"], k)
    by_distance = jnp.einsum("qhd,rhd->hqr", q + block["distance_bias"], distances)
    scores = jnp.where(visible, (by_content + skew(by_distance, len(x))) / math.sqrt(HEAD_SIZE), -jnp.inf)
    return dense(block["output"], jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(x.shape))


def skew(scores: jax.Array, keys: int) -> jax.Array:
    """[heads, queries, distances] to [heads, queries, keys]."""
    padded = jnp.pad(scores, ((0, 0), (0, 0), (1, 0)))
    return padded.reshape(HEADS, -1, scores.shape[1])[:, 1:].reshape(scores.shape)[..., :keys]


def convolution(block: Weights, x: jax.Array) -> jax.Array:
    return after_depthwise(block, causal_conv(block["depthwise"], before_depthwise(block, x)))


def before_depthwise(block: Weights, x: jax.Array) -> jax.Array:
    return jax.nn.glu(dense(block["up"], layer_norm(block["norm"], x)))


def after_depthwise(block: Weights, x: jax.Array) -> jax.Array:
    return dense(block["down"], jax.nn.silu(layer_norm(block["inner_norm"], x)))
