"""A speech enhancer with the shapes of GTCRN. Arrays are [time, bins, channels]."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.models import gru
from benchmarks.models.layers import Weights, dense, draw, noise

PULSE, BINS, LOW_BINS, BANDS, WIDTH, DILATIONS = 1, 257, 65, 64, 16, (1, 2, 5)
_HALF, _NARROW_BINS = WIDTH // 2, 33


def weights() -> Weights:
    rng = np.random.default_rng(0)
    cell = lambda inputs, size: {"input": draw(rng, inputs, 3 * size), "hidden": draw(rng, size, 3 * size)}
    conv = lambda *shape: draw(rng, *shape) | {"norm": 1 + 0.1 * rng.standard_normal((3, shape[-1]), np.float32)}
    path = lambda count, size: {
        "cells": [cell(_HALF, size) for _ in range(count)],
        "mix": draw(rng, WIDTH, WIDTH),
        "norm": 0.5 + 0.1 * rng.standard_normal((2, _NARROW_BINS, WIDTH), np.float32),
    }
    block = lambda: {
        "up": conv(1, 1, 3 * _HALF, WIDTH),
        "depthwise": conv(3, 3, 1, WIDTH),
        "down": conv(1, 1, WIDTH, _HALF),
        "cell": cell(_HALF, WIDTH),
        "gate": draw(rng, WIDTH, _HALF),
    }
    return {
        "merge": draw(rng, BINS - LOW_BINS, BANDS)["w"],
        "split": draw(rng, BANDS, BINS - LOW_BINS)["w"],
        "narrow": [conv(1, 5, 9, WIDTH), conv(1, 5, _HALF, WIDTH)],
        "widen": [conv(1, 5, _HALF, WIDTH), conv(1, 5, WIDTH, 2)],
        "encoder": [block() for _ in DILATIONS],
        "decoder": [block() for _ in DILATIONS],
        "paths": [{"bins": path(4, _HALF // 2), "time": path(2, _HALF)} for _ in range(2)],
    }


def example(frames: int) -> np.ndarray:
    return noise(frames, BINS, 2)


def offline(weights: Weights, spectra: jax.Array) -> jax.Array:
    real, imaginary = spectra[..., 0], spectra[..., 1]
    x = jnp.stack([jnp.sqrt(real**2 + imaginary**2 + 1e-12), real, imaginary], -1)
    x, skips = _neighbours(_banded(weights["merge"], x)), []
    for layer in weights["narrow"]:
        skips.append(x := jax.nn.leaky_relu(_conv(layer, x, stride=2)))
    for block, dilation in zip(weights["encoder"], DILATIONS, strict=True):
        skips.append(x := _temporal(block, x, dilation))
    for paths in weights["paths"]:
        x = _dual_path(paths, x)
    for block, dilation in zip(weights["decoder"], DILATIONS[::-1], strict=True):
        x = _temporal(block, x + skips.pop(), dilation)
    for layer, activation in zip(weights["widen"], (jax.nn.leaky_relu, jnp.tanh), strict=True):
        x = activation(_conv(layer, x + skips.pop(), spread=2))
    mask = _banded(weights["split"], x)
    return jnp.stack(
        [real * mask[..., 0] - imaginary * mask[..., 1], imaginary * mask[..., 0] + real * mask[..., 1]], -1
    )


def _banded(matrix: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.concatenate([x[:, :LOW_BINS], (x[:, LOW_BINS:].mT @ matrix).mT], 1)


def _neighbours(x: jax.Array) -> jax.Array:
    padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    return jnp.stack([padded[:, k : k + x.shape[1]] for k in range(3)], -1).reshape(*x.shape[:2], -1)


def _conv(layer: Weights, x: jax.Array, stride: int = 1, spread: int = 1, dilation: int = 1) -> jax.Array:
    """Causal in time, and followed by a batch norm."""
    frames, bins, depth, _ = layer["w"].shape
    padding, layout = [((frames - 1) * dilation, 0), (bins // 2,) * 2], ("NHWC", "HWIO", "NHWC")
    groups = x.shape[-1] // depth
    y = lax.conv_general_dilated(x[None], layer["w"], (1, stride), padding, (1, spread), (dilation, 1), layout, groups)
    mean, scale, shift = layer["norm"]
    return (y[0] + layer["b"] - mean) * scale + shift


def _recur(layer: Weights, x: jax.Array, reverse: bool = False) -> jax.Array:
    start = jnp.zeros((*x.shape[1:-1], len(layer["hidden"]["w"])))
    return lax.scan(lambda hidden, frame: (gru.cell(layer, hidden, frame),) * 2, start, x, reverse=reverse)[1]


def _temporal(block: Weights, x: jax.Array, dilation: int) -> jax.Array:
    y, kept = jnp.split(x, 2, -1)
    y = jax.nn.leaky_relu(_conv(block["up"], _neighbours(y)))
    y = _conv(block["down"], jax.nn.leaky_relu(_conv(block["depthwise"], y, dilation=dilation)))
    y = y * jax.nn.sigmoid(dense(block["gate"], _recur(block["cell"], (y**2).mean(1))))[:, None]
    return jnp.stack([y, kept], -1).reshape(x.shape)


def _dual_path(paths: Weights, x: jax.Array) -> jax.Array:
    def mixed(path: Weights, y: jax.Array) -> jax.Array:
        return jax.nn.standardize(dense(path["mix"], y), (1, 2)) * path["norm"][0] + path["norm"][1]

    halves = jnp.split(x.swapaxes(0, 1), 2, -1)
    ways = [_recur(cell, halves[k // 2], reverse=k % 2 == 1) for k, cell in enumerate(paths["bins"]["cells"])]
    x = x + mixed(paths["bins"], jnp.concatenate(ways, -1).swapaxes(0, 1))
    groups = [_recur(cell, half) for cell, half in zip(paths["time"]["cells"], jnp.split(x, 2, -1), strict=True)]
    return x + mixed(paths["time"], jnp.concatenate(groups, -1))
