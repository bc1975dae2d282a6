"""A causal convolution and a stack of GRUs, as in small speech enhancers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.models.layers import Weights, causal_conv, dense, draw, noise

PULSE, LAYERS = 1, 2
INPUTS, WIDTH, OUTPUTS, TAPS = 64, 256, 64, 3


def weights(layers: int = LAYERS) -> Weights:
    rng = np.random.default_rng(0)
    return {
        "input": draw(rng, TAPS, INPUTS, WIDTH),
        "layers": [{name: draw(rng, WIDTH, 3 * WIDTH) for name in ("input", "hidden")} for _ in range(layers)],
        "output": draw(rng, WIDTH, OUTPUTS),
    }


def example(frames: int, seed: int = 1) -> np.ndarray:
    return noise(frames, INPUTS, seed=seed)


def offline(weights: Weights, x: jax.Array) -> jax.Array:
    x = jax.nn.relu(causal_conv(weights["input"], x))
    for layer in weights["layers"]:
        x = recur(layer, x)
    return dense(weights["output"], x)


def recur(layer: Weights, x: jax.Array) -> jax.Array:
    def step(hidden: jax.Array, frame: jax.Array) -> tuple[jax.Array, jax.Array]:
        hidden = cell(layer, hidden, frame)
        return hidden, hidden

    return lax.scan(step, jnp.zeros(WIDTH, x.dtype), x)[1]


def cell(layer: Weights, hidden: jax.Array, frame: jax.Array) -> jax.Array:
    reset_x, update_x, new_x = jnp.split(dense(layer["input"], frame), 3, -1)
    reset_h, update_h, new_h = jnp.split(dense(layer["hidden"], hidden), 3, -1)
    update = jax.nn.sigmoid(update_x + update_h)
    return (1 - update) * jnp.tanh(new_x + jax.nn.sigmoid(reset_x + reset_h) * new_h) + update * hidden
