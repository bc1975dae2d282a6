"""The WaveNet in SequenceLayers, whose layers bring their own streaming state."""

from typing import Any

import jax
import jax.numpy as jnp
import sequence_layers.jax as sl

from benchmarks.models import wavenet
from benchmarks.models.layers import Weights
from benchmarks.peers import jax_steps, jitted
from benchmarks.workloads import Push, Workload


def convolution(layer: Weights, dilation: int = 1) -> sl.SequenceLayer:
    taps, _, filters = layer["w"].shape
    made = sl.Conv1D.Config(filters, taps, dilation_rate=dilation, padding="causal").make()
    return made.bind({"params": {"kernel": layer["w"], "bias": layer["b"]}})


def convolutions(weights: Weights) -> list[sl.SequenceLayer]:
    dilated = (convolution(layer["in"], wavenet.dilation(k)) for k, layer in enumerate(weights["layers"]))
    return [convolution(weights["input"]), *dilated]


def step(weights: Weights, states: list[Any], x: jax.Array) -> tuple[list[Any], jax.Array]:
    """The layers' `step` does everything that has a history. The rest has no state to keep."""
    layers, states = convolutions(weights), list(states)

    def convolve(k: int, x: jax.Array) -> jax.Array:
        y, states[k] = layers[k].step(sl.Sequence.from_values(x[None]), states[k], training=False)
        return y.values[0]

    return states, jax_steps.wavenet_body(weights, convolve, x)


def by_layers(workload: Workload) -> dict[str, Push]:
    _, weights, caches = jax_steps.wavenet_stepper(workload.weights)
    states = [
        layer.get_initial_state(1, sl.ShapeDType(cache.shape[1:], jnp.float32), training=False)
        for layer, cache in zip(convolutions(weights), caches, strict=True)
    ]
    return jitted.configurations(step, weights, states)
