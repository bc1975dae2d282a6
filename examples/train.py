"""Train a recurrent noise suppressor on one long recording, a segment at a time.

The model is written offline. Its streaming state goes from each segment to the next, so it keeps its context, while
gradients stop at the segment's start. Only one segment is ever in memory.
"""

import argparse
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import audio
import files
import jax
import jax.numpy as jnp
import numpy as np
import synthetic
from jax import lax

import pulsejax

Params = dict[str, jax.Array]

RATE, HOP, WINDOW = 16_000, 160, 320
BINS, WIDTH = WINDOW // 2 + 1, 48
PULSE = 10 * HOP
SEGMENT = 10 * PULSE  # one second
NOISE_LEVEL, LEARNING_RATE = 0.05, 3e-3
REPORT_EVERY = 20  # segments


def initial_params(seed: int = 0) -> Params:
    rng = np.random.default_rng(seed)
    shapes = {"context": (3, BINS, WIDTH), "recurrent": (2 * WIDTH, 2 * WIDTH), "mask": (WIDTH, BINS)}
    matrices = {name: rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape) for name, shape in shapes.items()}
    biases = {f"{name}_bias": rng.normal(0, 0.1, shape[-1]) for name, shape in shapes.items()}
    return jax.tree.map(jnp.float32, matrices | biases)


def magnitudes(wave: jax.Array) -> jax.Array:
    places = HOP * jnp.arange(len(wave) // HOP)[:, None] + jnp.arange(WINDOW)
    return jnp.abs(jnp.fft.rfft(jnp.pad(wave, (WINDOW - HOP, 0))[places] * jnp.hanning(WINDOW)))


def frame_errors(params: Params, noisy: jax.Array, clean: jax.Array) -> jax.Array:
    """For each frame, the squared error of the masked spectrum. The mask sees one frame ahead."""

    def cell(hidden: jax.Array, frame: jax.Array) -> tuple[jax.Array, jax.Array]:
        gate, candidate = jnp.split(
            jnp.concatenate([frame, hidden]) @ params["recurrent"] + params["recurrent_bias"], 2
        )
        hidden = hidden + jax.nn.sigmoid(gate) * (jnp.tanh(candidate) - hidden)
        return hidden, hidden

    spectrum, layout = magnitudes(noisy), ("NWC", "WIO", "NWC")
    x = lax.conv_general_dilated(jnp.log1p(spectrum)[None], params["context"], (1,), "SAME", dimension_numbers=layout)
    _, x = lax.scan(cell, jnp.zeros(WIDTH), jnp.tanh(x[0] + params["context_bias"]))
    mask = jax.nn.sigmoid(x @ params["mask"] + params["mask_bias"])
    return ((mask * spectrum - magnitudes(clean)) ** 2).mean(1)


pulsed_errors = pulsejax.pulsify(frame_errors, PULSE, in_axes=(None, 0, 0))


class Progress(NamedTuple):
    """How far the recording has been heard."""

    state: pulsejax.State
    warm_up: jax.Array  # leading outputs that belong to no frame, and are still to come


def start(params: Params) -> Progress:
    model = pulsed_errors.bind(params, np.zeros(PULSE), np.zeros(PULSE))
    return Progress(model.init(), jnp.int32(model.delay))


def segment_loss(params: Params, progress: Progress, noisy: jax.Array, clean: jax.Array) -> tuple[jax.Array, Progress]:
    """The mean error of the frames that this segment completes."""
    model = pulsed_errors.bind(params, noisy, clean)
    pulses = noisy.reshape(-1, PULSE), clean.reshape(-1, PULSE)
    state, errors = lax.scan(lambda state, chunks: model.step(state, *chunks), progress.state, pulses)
    real = jnp.arange(errors.size) >= progress.warm_up
    return errors.ravel().mean(where=real), Progress(state, jnp.maximum(progress.warm_up - errors.size, 0))


class Adam(NamedTuple):
    params: Params
    mean: Params
    square: Params
    steps: jax.Array

    @classmethod
    def at(cls, params: Params) -> "Adam":
        zeros = jax.tree.map(jnp.zeros_like, params)
        return cls(params, zeros, zeros, jnp.float32(0))

    def descend(self, gradient: Params) -> "Adam":
        steps = self.steps + 1
        mean = jax.tree.map(lambda old, g: 0.9 * old + 0.1 * g, self.mean, gradient)
        square = jax.tree.map(lambda old, g: 0.99 * old + 0.01 * g**2, self.square, gradient)
        rate = LEARNING_RATE * jnp.sqrt(1 - 0.99**steps) / (1 - 0.9**steps)
        params = jax.tree.map(lambda p, m, s: p - rate * m / (jnp.sqrt(s) + 1e-8), self.params, mean, square)
        return Adam(params, mean, square, steps)


@jax.jit
def update(adam: Adam, progress: Progress, noisy: jax.Array, clean: jax.Array) -> tuple[Adam, Progress, jax.Array]:
    (loss, progress), gradient = jax.value_and_grad(segment_loss, has_aux=True)(adam.params, progress, noisy, clean)
    return adam.descend(gradient), progress, loss


def train(params: Params, segments: Iterable[np.ndarray]) -> Iterator[tuple[Params, float]]:
    """Add noise to each clean segment and learn from it. Yields the new parameters, and the loss before them."""
    adam, progress = Adam.at(params), start(params)
    for index, clean in enumerate(segments):
        adam, progress, loss = update(adam, progress, clean + synthetic.noise(SEGMENT, NOISE_LEVEL, index), clean)
        yield adam.params, float(loss)


def synthetic_segments(count: int) -> Iterator[np.ndarray]:
    phrases = (synthetic.voice(2 * SEGMENT, RATE, seed).reshape(2, SEGMENT) for seed in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(phrases), count)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="?", help="clean speech of any length (default: 200 s of a synthetic voice)")
    parser.add_argument("--save", metavar="FILE", help="where to save the parameters, as .npz")
    args = parser.parse_args(argv)

    segments = synthetic_segments(200) if args.audio is None else audio.read_blocks(args.audio, RATE, SEGMENT)
    steps, seconds = train(initial_params(), segments), 0
    while recent := list(itertools.islice(steps, REPORT_EVERY)):
        params, seconds = recent[-1][0], seconds + len(recent) * SEGMENT // RATE
        print(f"{seconds:6d} s  loss {np.mean([loss for _, loss in recent]):.4f}", flush=True)
    if not seconds:
        raise SystemExit(f"{args.audio} is shorter than one segment of {SEGMENT / RATE:g} s")
    if args.save is not None:
        with files.replacing(args.save.removesuffix(".npz") + ".npz") as scratch:
            np.savez(scratch, **params)


if __name__ == "__main__":
    main()
