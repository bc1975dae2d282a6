"""Guitar amplifiers with the shapes of Neural Amp Modeler's WaveNets. Inside, arrays are [channels, time]."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.models.layers import Weights, draw, noise

PULSE = 64


class Stack(NamedTuple):
    channels: int
    layers: Sequence[tuple[int, int]]  # taps and dilation
    head: tuple[int, int]  # taps and channels
    activation: Callable[[jax.Array], jax.Array]


_DOUBLING = [(3, 2**k) for k in range(10)]
_RISING = [(6, dilation) for dilation in (1, 3, 7, 17, 41, 101, 239)]
_A2 = [*_RISING, *_RISING, (15, 1), (15, 13), *_RISING]
KINDS = {
    "a1": [Stack(16, _DOUBLING, (1, 8), jnp.tanh), Stack(8, _DOUBLING, (1, 1), jnp.tanh)],
    "a2-8": [Stack(8, _A2, (16, 1), jax.nn.leaky_relu)],
    "a2-3": [Stack(3, _A2, (16, 1), jax.nn.leaky_relu)],
}


def weights(stacks: Sequence[Stack]) -> list[Weights]:
    rng = np.random.default_rng(0)

    def layer(taps: int, n: int) -> Weights:
        return {"conv": draw(rng, taps, n, n), "dry": draw(rng, n, 1)["w"], "residual": draw(rng, 1, n, n)}

    return [
        {
            "input": draw(rng, stack.channels, inputs)["w"],
            "layers": [layer(taps, stack.channels) for taps, _ in stack.layers],
            "head": draw(rng, stack.head[0], stack.channels, stack.head[1]),
        }
        for stack, inputs in zip(stacks, [1, *(stack.channels for stack in stacks)], strict=False)
    ]


def example(samples: int) -> np.ndarray:
    return 0.1 * noise(samples)


def offline(stacks: Sequence[Stack], weights: Sequence[Weights], wave: jax.Array) -> jax.Array:
    """The input follows endless silence, so it is padded once and no layer pads."""
    reach = sum(stack.head[0] - 1 + sum((taps - 1) * dilation for taps, dilation in stack.layers) for stack in stacks)
    x = dry = jnp.pad(wave, (reach, 0))[None]
    skips = None
    for stack, own in zip(stacks, weights, strict=True):
        x = own["input"] @ x
        for (_, dilation), layer in zip(stack.layers, own["layers"], strict=True):
            z = _valid(layer["conv"], x, dilation)
            n = z.shape[1]
            z = stack.activation(z + layer["dry"] @ dry[:, -n:])
            x, skips = x[:, -n:] + _valid(layer["residual"], z), z if skips is None else skips[:, -n:] + z
        skips = _valid(own["head"], skips)
    return skips[0]


def _valid(layer: Weights, x: jax.Array, dilation: int = 1) -> jax.Array:
    y = lax.conv_general_dilated(x[None], layer["w"], [1], "VALID", None, [dilation], ("NCW", "WIO", "NCW"))
    return y[0] + layer["b"][:, None]
