"""A WaveNet keyword spotter: gated, dilated causal convolutions with skip connections."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.layers import Weights, causal_conv, dense, draw, noise

PULSE, LAYERS = 8, 24
INPUTS, RESIDUAL, GATE, SKIP, OUTPUTS, TAPS = 20, 16, 64, 32, 2, 3


def dilation(index: int) -> int:
    return 2 ** (index % 4)


def weights(layers: int = LAYERS) -> Weights:
    rng = np.random.default_rng(0)
    shapes = {
        "filter": (TAPS, RESIDUAL, GATE),
        "gate": (TAPS, RESIDUAL, GATE),
        "residual": (GATE, RESIDUAL),
        "skip": (GATE, SKIP),
    }
    return {
        "input": draw(rng, TAPS, INPUTS, RESIDUAL),
        "layers": [{name: draw(rng, *shape) for name, shape in shapes.items()} for _ in range(layers)],
        "hidden": draw(rng, SKIP, SKIP),
        "output": draw(rng, SKIP, OUTPUTS),
    }


def example(frames: int, seed: int = 1) -> np.ndarray:
    return noise(frames, INPUTS, seed=seed)


def offline(weights: Weights, x: jax.Array) -> jax.Array:
    x, skips = causal_conv(weights["input"], x), 0.0
    for index, layer in enumerate(weights["layers"]):
        filtered = causal_conv(layer["filter"], x, dilation(index))
        gate = causal_conv(layer["gate"], x, dilation(index))
        gated = jnp.tanh(filtered) * jax.nn.sigmoid(gate)
        x, skips = x + dense(layer["residual"], gated), skips + dense(layer["skip"], gated)
    return head(weights, skips)


def head(weights: Weights, skips: jax.Array) -> jax.Array:
    return dense(weights["output"], jax.nn.relu(dense(weights["hidden"], jax.nn.relu(skips))))
