"""`pulsed(x)` on long inputs: against `jax.jit(fn)(x)`, on 200,000 frames of attention, and at ten times the size."""

import argparse
import functools
from typing import Any

import jax
import numpy as np

from benchmarks import options, process, timing, workloads
from benchmarks.models import attention, conformer
from benchmarks.models.layers import noise
from benchmarks.report import megabytes, progress, show
from pulsejax import pulsify

# The offline Conformer's memory is quadratic.
LENGTHS = {"wavenet": 50_000, "gru": 10_000, "conformer": 2_000}
ATTENTION_LENGTHS, ATTENTION_WIDTH, WINDOW = (20_000, 50_000, 100_000, 200_000), 64, 64
# What grows, the model, and its size before that.
GROWTH = [
    ("layers", "wavenet", {"layers": 8, "frames": 4_000}),
    ("layers", "conformer", {"layers": 2, "frames": 1_000}),
    ("context", "conformer", {"layers": 2, "frames": 4_000, "context": 64}),
    ("frames", "wavenet", {"layers": 8, "frames": 20_000}),
    ("frames", "gru", {"layers": 2, "frames": 2_000}),
    ("frames", "conformer", {"layers": 2, "frames": 2_000}),
]


def blocking(fn: Any, *args: Any) -> timing.Call:
    placed = jax.device_put(args)
    return lambda: jax.block_until_ready(fn(*placed))


def against_jit(quick: bool) -> None:
    rows = []
    for name, frames in LENGTHS.items():
        progress(name)
        workload = workloads.own(name, quick)
        args = workload.weights, workload.example(frames // 10 if quick else frames)
        calls = {"pulsed": blocking(workload.pulsed(), *args), "jit": blocking(jax.jit(workload.offline), *args)}
        if not workloads.agrees(*(np.asarray(call()) for call in calls.values())):
            raise SystemExit(f"{name}: pulsed(x) differs from the offline function.")
        seconds = timing.race(calls, rounds=1 if quick else 5)
        rows.append(
            {
                "Model": name,
                "Frames": f"{len(args[1]):,}",
                "pulsed(x), ms": f"{1e3 * seconds['pulsed']:,.1f}",
                "jax.jit(fn)(x), ms": f"{1e3 * seconds['jit']:,.1f}",
                "Ratio": f"{seconds['pulsed'] / seconds['jit']:.2f}",
                "Target": "under 1" if name == "conformer" else "at most 1.2",
            }
        )
    show("A whole sequence.", rows)


def attention_cost(frames: int) -> tuple[float, int]:
    fn, weights = functools.partial(attention.offline, window=WINDOW), attention.weights(ATTENTION_WIDTH)
    x = noise(frames, ATTENTION_WIDTH)
    call = blocking(pulsify(fn, 8, in_axes=(None, 0)), weights, x)
    # The offline function can only afford a piece. The last frames see nothing before this one.
    if not workloads.agrees(np.asarray(call()[-WINDOW:]), np.asarray(jax.jit(fn)(weights, x[-2 * WINDOW :])[WINDOW:])):
        raise SystemExit("windowed attention: pulsed(x) differs from the offline function.")
    return timing.race({0: call}, rounds=3)[0], process.peak_resident()


def long_attention(quick: bool) -> None:
    rows = []
    for frames in (2_000, 4_000) if quick else ATTENTION_LENGTHS:
        seconds, peak = process.alone(attention_cost, frames)
        rows.append(
            {
                "Frames": f"{frames:,}",
                "Seconds": f"{seconds:.3f}",
                "Per frame, us": f"{1e6 * seconds / frames:.2f}",
                "Peak memory, MB": megabytes(peak),
            }
        )
    show(f"Attention of width {ATTENTION_WIDTH} with a sliding window of {WINDOW}, each in its own process.", rows)


def costs(name: str, size: dict[str, int]) -> dict[str, float]:
    jax.block_until_ready(jax.jit(jax.numpy.negative)(1.0))  # the backend's start is not the model's cost
    before, model = process.resident(), workloads.MODELS[name]
    args = model.weights(size["layers"]), model.example(size["frames"])
    fn = functools.partial(conformer.offline, context=size["context"]) if "context" in size else model.offline
    pulsed = pulsify(fn, model.PULSE, in_axes=(None, 0))
    _, bind, _ = process.apart_from_xla(lambda: pulsed.bind(*args))
    call = blocking(pulsed, *args)
    _, _, compiling = process.apart_from_xla(call)
    run = timing.race({0: call}, rounds=3)[0]
    added = (process.peak_resident() - before) / 1e6
    return {"bind, s": bind, "XLA, s": compiling, "pulsed(x), s": run, "Added memory, MB": added}


def scaling(quick: bool) -> None:
    rows = []
    for grown, name, size in GROWTH[:1] if quick else GROWTH:
        progress(f"{name}: {grown}")
        small, large = (process.alone(costs, name, size | {grown: factor * size[grown]}) for factor in (1, 10))
        changes = {key: f"{small[key]:.3g} to {large[key]:.4g} (x{large[key] / small[key]:.1f})" for key in small}
        rows.append({"Model": name, "Grows": f"{grown}, {size[grown]:,} to {10 * size[grown]:,}", **changes})
    show("Ten times the size, each in its own process.", rows)


def main() -> None:
    parts = {"jit": against_jit, "attention": long_attention, "scaling": scaling}
    args = options.parse(argparse.ArgumentParser(description=__doc__), parts)
    for name in args.names:
        parts[name](args.quick)


if __name__ == "__main__":
    main()
