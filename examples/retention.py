"""Stream a small RetNet that is written only in its parallel form, beside its recurrence written by hand."""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax import Model, pulsify

WIDTH, HEADS, LAYERS = 64, 4, 2
DEPTH = WIDTH // HEADS
DECAYS = (1 - 2.0 ** (-5 - np.arange(HEADS))).astype(np.float32)


class Layer(NamedTuple):
    project: np.ndarray  # to queries, keys, values and gates
    out: np.ndarray
    up: np.ndarray
    down: np.ndarray


def random_layers(seed: int = 0) -> list[Layer]:
    rng = np.random.default_rng(seed)
    shapes = (WIDTH, 4 * WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)
    return [Layer(*(np.float32(rng.normal(size=s) / np.sqrt(s[0])) for s in shapes)) for _ in range(LAYERS)]


def normalise(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-2)


def block(layer: Layer, x: jax.Array, retain: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """All of a layer on [time, WIDTH], apart from how it remembers."""
    q, k, v, gate = (y.reshape(len(x), HEADS, DEPTH) for y in jnp.split(normalise(x) @ layer.project, 4, -1))
    x += (normalise(retain(q / DEPTH**0.5, k, v)) * jax.nn.silu(gate)).reshape(x.shape) @ layer.out
    return x + jax.nn.gelu(normalise(x) @ layer.up) @ layer.down


def retention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """As it is trained: every frame against every earlier one."""
    gap = jnp.arange(len(q))[:, None] - jnp.arange(len(q))
    decay = jnp.where(gap >= 0, DECAYS[:, None, None] ** jnp.maximum(gap, 0), 0)
    return jnp.einsum("hij,jhd->ihd", jnp.einsum("ihd,jhd->hij", q, k) * decay, v)


def forward(layers: list[Layer], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = block(layer, x, retention)
    return x


def bind(layers: list[Layer], pulse: int) -> Model:
    return pulsify(forward, pulse, in_axes=(None, 0)).bind(layers, np.zeros((pulse, WIDTH), np.float32))


def by_hand(layers: list[Layer]) -> Callable[[np.ndarray], np.ndarray]:
    """The `push` of the recurrent form, which pulsejax makes needless."""

    def frame(state: jax.Array, qkv: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, k, v = qkv
        state = DECAYS[:, None, None] * state + k[:, :, None] * v[:, None]
        return state, jnp.einsum("hk,hkv->hv", q, state)

    def step(old: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        new: list[jax.Array] = []

        def retain(*qkv: jax.Array) -> jax.Array:
            state, y = jax.lax.scan(frame, old[len(new)], qkv)
            new.append(state)
            return y

        for layer in layers:
            x = block(layer, x, retain)
        return new, x

    jitted, states = jax.jit(step, donate_argnums=0), [jnp.zeros((HEADS, DEPTH, DEPTH)) for _ in layers]

    def push(x: np.ndarray) -> np.ndarray:
        states[:], y = jitted(states, x)
        return np.asarray(y)

    return push


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pulse", type=int, default=1, help="frames in a push (default 1)")
    parser.add_argument("--pushes", type=int, default=10_000, help="how many to time (default 10000)")
    parser.add_argument("--engine", choices=["auto", "native", "xla"], default="auto")
    args = parser.parse_args(argv)
    if min(args.pulse, args.pushes) < 1:
        raise SystemExit("--pulse and --pushes must be at least 1")

    layers = random_layers()
    model = bind(layers, args.pulse)
    print(f"state: {sum(x.nbytes for x in jax.tree.leaves(model.init().buffers)):,} bytes at any length")
    pieces = np.random.default_rng(1).normal(size=(args.pushes, args.pulse, WIDTH)).astype(np.float32)
    outputs = []
    for name, push in {"pulsejax": model.stream(engine=args.engine).push, "by hand": by_hand(layers)}.items():
        seconds, frames = [], []
        for piece in pieces:
            start = time.perf_counter()
            frames.append(push(piece))
            seconds.append(time.perf_counter() - start)
        outputs.append(np.concatenate(frames))
        print(f"{name}: {1e6 * np.median(seconds):.1f} µs a push")
    offline = np.asarray(jax.jit(forward)(layers, pieces.reshape(-1, WIDTH)[:256]))
    print(f"largest difference from the recurrence by hand: {abs(outputs[0] - outputs[1]).max():.1e}")
    print(f"largest difference from the parallel form: {abs(outputs[0][: len(offline)] - offline).max():.1e}")


if __name__ == "__main__":
    main()
