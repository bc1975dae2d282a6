"""The Silero voice activity detector at 16 kHz, as one function of the whole waveform."""

import importlib.util
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from safetensors import SafetensorError
from safetensors.numpy import load_file

import pulsejax

Weights = dict[str, np.ndarray]

RATE = 16_000
PULSE = 512  # samples per decision: 32 ms
CONTEXT = 64  # samples of the previous frame that each frame also sees
FFT_SIZE, FFT_HOP = 256, 128
STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}
SHAPES = {
    "stft_conv.weight": (258, 1, FFT_SIZE),
    "conv1.weight": (128, 129, 3),
    "conv1.bias": (128,),
    "conv2.weight": (64, 128, 3),
    "conv2.bias": (64,),
    "conv3.weight": (64, 64, 3),
    "conv3.bias": (64,),
    "conv4.weight": (128, 64, 3),
    "conv4.bias": (128,),
    "lstm_cell.weight_ih": (512, 128),
    "lstm_cell.bias_ih": (512,),
    "lstm_cell.weight_hh": (512, 128),
    "lstm_cell.bias_hh": (512,),
    "final_conv.weight": (1, 128, 1),
    "final_conv.bias": (1,),
}


def speech_probability(weights: Weights, wave: jax.Array) -> jax.Array:
    """One probability for every 512 samples. A last, partial frame is filled with silence."""
    count = -(-len(wave) // PULSE)
    padded = jnp.pad(wave, (CONTEXT, PULSE))
    frames = padded[PULSE * jnp.arange(count)[:, None] + jnp.arange(CONTEXT + PULSE)]
    hidden = jax.nn.relu(lstm(weights, frame_features(weights, frames)))
    return jax.nn.sigmoid(hidden @ weights["final_conv.weight"].ravel() + weights["final_conv.bias"])


def frame_features(weights: Weights, frames: jax.Array) -> jax.Array:
    """[frames, samples] to [frames, 128]. The convolutions run within each frame."""
    x = jnp.pad(frames, ((0, 0), (0, FFT_SIZE // 4)), "reflect")[:, None]
    real, imaginary = jnp.split(lax.conv(x, weights["stft_conv.weight"], (FFT_HOP,), "VALID"), 2, axis=1)
    x = jnp.sqrt(real**2 + imaginary**2)
    for name, stride in STRIDES.items():
        x = lax.conv_general_dilated(x, weights[f"{name}.weight"], (stride,), [(1, 1)])
        x = jax.nn.relu(x + weights[f"{name}.bias"][:, None])
    return x[:, :, 0]


def lstm(weights: Weights, x: jax.Array) -> jax.Array:
    def cell(
        carry: tuple[jax.Array, jax.Array], from_input: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        hidden, memory = carry
        enter, keep, candidate, show = jnp.split(from_input + weights["lstm_cell.weight_hh"] @ hidden, 4)
        memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(show) * jnp.tanh(memory)
        return (hidden, memory), hidden

    bias = weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]
    zeros = jnp.zeros(x.shape[1], x.dtype)
    return lax.scan(cell, (zeros, zeros), x @ weights["lstm_cell.weight_ih"].T + bias)[1]


def bind(weights: Weights) -> pulsejax.Model:
    """The detector, ready to stream."""
    return pulsejax.pulsify(speech_probability, PULSE, in_axes=(None, 0)).bind(weights, np.zeros(PULSE, np.float32))


def package_file(name: str) -> Path:
    """A data file of the silero-vad package. Importing the package would need torch."""
    spec = importlib.util.find_spec("silero_vad")
    if spec is None or spec.origin is None:
        raise SystemExit("no Silero weights: give their path, or run `pip install --no-deps silero-vad`")
    return Path(spec.origin).parent / "data" / name


def load(path: str | os.PathLike[str] | None = None) -> Weights:
    """Weights from a copy of silero_vad_16k.safetensors: by default, the silero-vad package's own."""
    path = path or package_file("silero_vad_16k.safetensors")
    try:
        weights = load_file(path)
    except FileNotFoundError:
        raise SystemExit(f"cannot read {path}: no such file") from None
    except (OSError, SafetensorError):
        raise SystemExit(f"cannot read {path}: not a safetensors file such as silero_vad_16k.safetensors") from None
    for name, shape in SHAPES.items():
        if name not in weights or weights[name].shape != shape:
            raise SystemExit(f"{path} is not the Silero VAD: it has no {name} of shape {shape}")
    return {name: weights[name].astype(np.float32) for name in SHAPES}
