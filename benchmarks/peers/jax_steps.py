"""The steps that a careful person writes by hand in JAX: explicit caches, and weight-only work done once.

Each maker returns `(step, weights, state)`, and `step(weights, state, x)` gives the next state and the output.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import conformer, gru, wavenet
from benchmarks.models.conformer import CONTEXT, HEAD_SIZE, HEADS
from benchmarks.models.layers import Weights, conv, dense, layer_norm

Stepper = tuple[Callable[[Weights, Any, jax.Array], tuple[Any, jax.Array]], Weights, Any]
HIDDEN = -1e30  # added to the scores of cache slots that are still empty


def history(layer: Weights, dilation: int = 1, groups: int = 1) -> np.ndarray:
    taps, inputs, _ = layer["w"].shape
    return np.zeros(((taps - 1) * dilation, inputs * groups), np.float32)


def cached_conv(layer: Weights, cache: jax.Array, x: jax.Array, dilation: int = 1) -> tuple[jax.Array, jax.Array]:
    window = jnp.concatenate([cache, x])
    return window[len(x) :], conv(layer, window, dilation)


def side_by_side(*layers: Weights) -> Weights:
    """Layers that read the same input, as one."""
    return jax.tree.map(lambda *parts: np.concatenate(parts, -1), *layers)


def wavenet_body(weights: Weights, convolve: Callable[[int, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`convolve(k, x)` steps the k-th convolution, counting the input's."""
    x, skips = convolve(0, x), 0.0
    for k, layer in enumerate(weights["layers"], 1):
        filtered, gate = jnp.split(convolve(k, x), 2, -1)
        y = dense(layer["out"], jnp.tanh(filtered) * jax.nn.sigmoid(gate))
        x, skips = x + y[:, : wavenet.RESIDUAL], skips + y[:, wavenet.RESIDUAL :]
    return wavenet.head(weights, skips)


def wavenet_stepper(weights: Weights) -> Stepper:
    def step(weights: Weights, caches: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        caches, kernels = list(caches), [weights["input"], *(layer["in"] for layer in weights["layers"])]

        def convolve(k: int, x: jax.Array) -> jax.Array:
            caches[k], y = cached_conv(kernels[k], caches[k], x, wavenet.dilation(k - 1) if k else 1)
            return y

        return caches, wavenet_body(weights, convolve, x)

    layers = [
        {"in": side_by_side(layer["filter"], layer["gate"]), "out": side_by_side(layer["residual"], layer["skip"])}
        for layer in weights["layers"]
    ]
    caches = [history(weights["input"]), *(history(layer["in"], wavenet.dilation(k)) for k, layer in enumerate(layers))]
    return step, weights | {"layers": layers}, caches


def gru_stepper(weights: Weights) -> Stepper:
    def step(weights: Weights, state: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        state = list(state)
        state[0], x = cached_conv(weights["input"], state[0], x)
        x = jax.nn.relu(x)
        for k, layer in enumerate(weights["layers"], 1):
            state[k] = x = gru.cell(layer, state[k], x)
        return state, dense(weights["output"], x)

    return step, weights, [history(weights["input"]), *np.zeros((len(weights["layers"]), 1, gru.WIDTH), np.float32)]


def conformer_stepper(weights: Weights) -> Stepper:
    def step(weights: Weights, state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        bias, caches = jnp.pad(state[0], (0, len(x))), []
        x = dense(weights["input"], x)
        for layer, (keys, values, past) in zip(weights["layers"], state[1], strict=True):
            x = x + 0.5 * conformer.feed_forward(layer["first"], x)
            keys, values, y = cached_attention(layer["attention"], keys, values, bias, x)
            x = x + y
            block = layer["convolution"]
            past, y = cached_conv(block["depthwise"], past, conformer.before_depthwise(block, x))
            x = x + conformer.after_depthwise(block, y)
            x = layer_norm(layer["norm"], x + 0.5 * conformer.feed_forward(layer["second"], x))
            caches.append((keys, values, past))
        return (bias[len(x) :], caches), x

    positions = np.asarray(conformer.sinusoids(jnp.arange(CONTEXT + conformer.PULSE - 1, -conformer.PULSE, -1)))

    def prepared(block: Weights) -> Weights:
        kept = {name: block[name] for name in ("norm", "output", "content_bias", "distance_bias")}
        distances = (positions @ block["distance"]).reshape(-1, HEADS, HEAD_SIZE).transpose(1, 2, 0).copy()
        return kept | {"qkv": side_by_side(block["query"], block["key"], block["value"]), "distances": distances}

    layers = [layer | {"attention": prepared(layer["attention"])} for layer in weights["layers"]]
    empty = np.zeros((HEADS, CONTEXT, HEAD_SIZE), np.float32)
    caches = [(empty, empty, history(layer["convolution"]["depthwise"], groups=conformer.WIDTH)) for layer in layers]
    return step, weights | {"layers": layers}, (np.full(CONTEXT, HIDDEN, np.float32), caches)


def cached_attention(
    block: Weights, keys: jax.Array, values: jax.Array, bias: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v = dense(block["qkv"], layer_norm(block["norm"], x)).reshape(-1, 3, HEADS, HEAD_SIZE).transpose(1, 2, 0, 3)
    keys, values = jnp.concatenate([keys, k], 1), jnp.concatenate([values, v], 1)
    by_content = (q + block["content_bias"][:, None]) @ keys.mT
    by_distance = conformer.skew((q + block["distance_bias"][:, None]) @ block["distances"], len(bias))
    y = jax.nn.softmax((by_content + by_distance) / math.sqrt(HEAD_SIZE) + bias) @ values
    return keys[:, len(x) :], values[:, len(x) :], dense(block["output"], y.swapaxes(0, 1).reshape(x.shape))


STEPS = {"wavenet": wavenet_stepper, "gru": gru_stepper, "conformer": conformer_stepper}
