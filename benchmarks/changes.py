"""What it costs to change a live stream: its controls, its weights, or a backlog in a pool."""

import argparse
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

import pulsejax
from benchmarks import options, timing, workloads
from benchmarks.models.layers import noise
from benchmarks.report import micros, show

POOL, BACKLOG, SPEAKER = 16, 1024, 64


def measure(name: str, engine: str, quick: bool) -> dict[str, str]:
    w = workloads.LOADERS[name](quick)
    piece, backlog = w.example(w.pulse), w.example(BACKLOG * w.pulse)

    def voiced(weights: Any, x: jax.Array, speaker: jax.Array) -> jax.Array:
        return w.offline(weights["model"], x + jnp.tanh(speaker @ weights["style"]))

    pulsed = pulsejax.pulsify(voiced, w.pulse, in_axes=(None, 0), controls="speaker")
    weights, speaker = {"model": w.weights, "style": noise(SPEAKER, piece.shape[-1])}, noise(SPEAKER)
    first = pulsed.bind(weights, piece, speaker=speaker)
    stream, pool = first.stream(engine=engine), first.pool(POOL, engine=engine)
    key, *_ = (pool.open(controls={"speaker": noise(SPEAKER, seed=k)}) for k in range(POOL))
    second, binding = timing.timed(
        lambda: pulsed.bind(jax.tree.map(lambda x: 0.9 * x, weights), piece, speaker=speaker)
    )
    stream.push(backlog)
    _, first_switch = timing.timed(functools.partial(stream.switch, second))
    models = itertools.cycle([first, second])
    calls = {
        "`update`": lambda: stream.update(speaker=speaker),
        "`pool.update`": lambda: pool.update(key, speaker=speaker),
        "`switch`": lambda: stream.switch(next(models)),
        "`pool.switch`": lambda: pool.switch(next(models)),
        "Backlog, solo": lambda: stream.push(backlog),
        "Backlog, in a pool": lambda: pool.push({key: backlog}),
    }
    seconds = {"Second `bind`": binding, "First `switch`": first_switch} | timing.race(calls, timing.rounds(quick))
    return {"Model": name, "Engine": engine, **{what: micros(spent) for what, spent in seconds.items()}}


def main() -> None:
    args = options.parse(argparse.ArgumentParser(description=__doc__), ("gru", "wavenet", "conformer"), ["gru"])
    rows = [measure(name, engine, args.quick) for name in args.names for engine in ("native", "xla")]
    show(f"Microseconds. The pool has {POOL} streams, and a backlog is {BACKLOG} pulses.", rows)


if __name__ == "__main__":
    main()
