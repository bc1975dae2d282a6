"""What one pulse costs through each interface, and what `bind` costs."""

import argparse
import functools

import jax
import numpy as np

from benchmarks import options, timing, workloads
from benchmarks.peers.jitted import carrying
from benchmarks.report import micros, progress, show
from benchmarks.workloads import Workload
from pulsejax import Model

PULSES, POOL = 256, 16


def measure(workload: Workload, quick: bool) -> dict[str, str]:
    pulsed, x = workload.pulsed(), workload.example(PULSES * workload.pulse)
    weights = jax.device_put(workload.weights)
    model, bind = timing.timed(lambda: jax.block_until_ready(pulsed.bind(weights, x)))
    stream, compiling = timing.timed(model.stream)
    step = functools.partial(jax.jit(Model.step, donate_argnums=1), model)
    batches = [np.stack([piece] * POOL) for piece in workload.pieces]
    # Each call, with the pulses that it takes.
    calls = {
        ("pulsed(x)", PULSES): lambda: np.asarray(pulsed(weights, x)),
        ("jitted step", 1): timing.feeding(carrying(step, model.init()), workload.pieces),
        ("Stream", 1): timing.feeding(stream.push, workload.pieces),
        (f"Stream, {PULSES} pulses at once", PULSES): functools.partial(model.stream().push, x),
        ("Pool of 1", 1): timing.feeding(workloads.pool_push(model, 1), [batch[:1] for batch in batches]),
        (f"Pool of {POOL}", POOL): timing.feeding(workloads.pool_push(model, POOL), batches),
    }
    for (_, pulses), call in calls.items():
        for _ in range(1 if pulses == PULSES else workload.warm_up):
            call()
    seconds = timing.race(calls, timing.rounds(quick))
    return {
        "Model": workload.name,
        **{name: micros(time / pulses) for (name, pulses), time in seconds.items()},
        "bind, s": f"{bind:.2f}",
        "First stream(), s": f"{compiling:.2f}",
    }


def main() -> None:
    args = options.parse(argparse.ArgumentParser(description=__doc__), workloads.LOADERS)
    rows = []
    for name in args.names:
        progress(name)
        rows.append(measure(workloads.LOADERS[name](args.quick), args.quick))
    show("Microseconds per pulse and stream, NumPy in and out.", rows)


if __name__ == "__main__":
    main()
