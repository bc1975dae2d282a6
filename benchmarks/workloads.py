"""The models that are timed, each with its weights, its inputs and the work that one pulse needs."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np

import pulsejax
from benchmarks import flops
from benchmarks.models import conformer, gru, wavenet
from benchmarks.models.layers import noise
from benchmarks.peers import jax_steps

Push = Callable[[np.ndarray], Any]
MODELS = {"wavenet": wavenet, "gru": gru, "conformer": conformer}


@dataclasses.dataclass
class Workload:
    name: str
    offline: Callable[[Any, Any], Any]
    weights: Any
    example: Callable[[int], np.ndarray]
    pulse: int
    weight_bytes: int  # read by every step
    flops: int  # per pulse and stream
    warm_up: int = 12  # pulses until every cache is full
    batch: int | None = None

    @functools.cached_property
    def pieces(self) -> list[np.ndarray]:
        """The first `warm_up` pulses. With a `batch`, each is [streams, frames, ...]."""
        x = self.example(self.warm_up * (self.batch or 1) * self.pulse)
        return list(x.reshape(self.warm_up, *([self.batch] if self.batch else []), self.pulse, *x.shape[1:]))

    def pulsed(self) -> pulsejax.Pulsed:
        return pulsejax.pulsify(self.offline, self.pulse, in_axes=(None, 0))

    def bind(self) -> pulsejax.Model:
        return self.pulsed().bind(self.weights, self.example(self.pulse))

    def live(self) -> Push:
        """The `push` of a new stream or, with a `batch`, of a full pool."""
        return pool_push(self.bind(), self.batch) if self.batch else self.bind().stream().push

    def as_batch(self, piece: np.ndarray) -> np.ndarray:
        return piece if self.batch else piece[None]

    def from_batched(self, push: Push) -> Push:
        """Adapt a `push` that always has a batch axis."""
        return push if self.batch else lambda piece: push(piece[None])[0]

    def joined(self, push: Push) -> np.ndarray:
        """Push every piece. A runtime may reuse its output buffer, so each result is copied."""
        return np.concatenate([np.array(push(piece)) for piece in self.pieces], axis=int(bool(self.batch)))

    def expected(self) -> np.ndarray:
        offline = jax.vmap(self.offline, (None, 0)) if self.batch else self.offline
        return np.asarray(jax.jit(offline)(self.weights, self.joined(lambda piece: piece)))


def pool_push(model: pulsejax.Model, size: int) -> Push:
    pool = model.pool(size)
    keys = [pool.open() for _ in range(size)]
    return lambda pieces: list(pool.push(dict(zip(keys, pieces, strict=True))).values())


def agrees(found: np.ndarray, expected: np.ndarray) -> bool:
    """Equal within 1e-4 of the output's scale. Of a quantiser's codes, 0.5% may differ through near-ties."""
    if found.shape != expected.shape:
        return False
    if np.issubdtype(expected.dtype, np.integer):
        return bool(np.mean(found != expected) < 0.005)
    return bool(np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max())


def nbytes(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def own(name: str, quick: bool = False, batch: int | None = None) -> Workload:
    """One of `MODELS`. Its work is counted on the hand-written step, where attention is already windowed."""
    model: ModuleType = MODELS[name]
    weights = model.weights(2 if quick else model.LAYERS)
    step, prepared, state = jax_steps.STEPS[name](weights)
    work = flops.count(step, prepared, state, model.example(model.PULSE))
    return Workload(name, model.offline, weights, model.example, model.PULSE, nbytes(prepared), work, batch=batch)


def silero_vad(quick: bool = False) -> Workload:
    import silero

    weights, example = silero.load(), lambda samples: 0.1 * noise(samples)
    work = flops.per_pulse(silero.speech_probability, weights, example, silero.PULSE, after=2)
    # Some taps of the last convolutions only ever meet padding.
    idle = (weights["conv3.weight"].nbytes + 2 * weights["conv4.weight"].nbytes) // 3
    return Workload("silero", silero.speech_probability, weights, example, silero.PULSE, nbytes(weights) - idle, work)


def mimi_codec(direction: str, quick: bool = False) -> Workload:
    """`direction` is "encode" or "decode"."""
    import mimi

    config, weights = mimi.load()
    if direction == "encode":
        offline, pulse = functools.partial(mimi.encode, config), mimi.frame_size(config)
        example = lambda samples: 0.1 * noise(samples)
        read = ("encoder", "downsample", "input_proj", "embed_sum")
    else:
        offline, pulse = functools.partial(mimi.decode, config), 1
        size, depth = config["codebook_size"], config["num_quantizers"]
        example = lambda frames: np.random.default_rng(1).integers(size, size=(frames, depth), dtype=np.int32)
        read = ("decoder", "upsample", "output_proj")
    weight_bytes = nbytes([x for name, x in weights.items() if any(part in name for part in read)])
    filled = config["sliding_window"] // mimi.LATENT_STRIDE + 1
    # Offline, a frame adds a row and a column of scores. At half the window's length, that is one full window.
    work = flops.per_pulse(offline, weights, example, pulse, after=filled // 2)
    return Workload(f"mimi-{direction}", offline, weights, example, pulse, weight_bytes, work, 4 if quick else filled)


LOADERS: dict[str, Callable[[bool], Workload]] = {
    **{name: functools.partial(own, name) for name in MODELS},
    "silero": silero_vad,
}
