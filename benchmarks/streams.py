"""How many streams one core keeps up with in real time, by the size of the pool."""

import argparse
import dataclasses

from benchmarks import options, timing, workloads
from benchmarks.report import micros, progress, show

SIZES = 1, 16, 256
# Seconds of audio in a pulse. The Conformer is taken to run on frames of 40 ms: 10 ms features, subsampled by 4.
PULSE_SECONDS = {"silero": 0.032, "conformer": 0.32}


def main() -> None:
    args = options.parse(argparse.ArgumentParser(description=__doc__), PULSE_SECONDS)
    rows = []
    for name in args.names:
        workload = workloads.LOADERS[name](args.quick)
        model = workload.bind()
        for size in SIZES[:2] if args.quick else SIZES:
            progress(f"{name}, pool of {size}")
            call = timing.feeding(workloads.pool_push(model, size), dataclasses.replace(workload, batch=size).pieces)
            for _ in range(workload.warm_up):
                call()
            seconds = timing.race({0: call}, rounds=1 if args.quick else 5)[0]
            rows.append(
                {
                    "Model": name,
                    "Pulse, ms": f"{1e3 * PULSE_SECONDS[name]:.0f}",
                    "Pool": size,
                    "Per push, us": micros(seconds),
                    "Per stream, us": micros(seconds / size),
                    "Real-time streams per core": f"{size * PULSE_SECONDS[name] / seconds / args.cores:,.0f}",
                    "Full pool keeps up": "yes" if seconds <= PULSE_SECONDS[name] else "no",
                }
            )
    show("Every stream of the pool pushes one pulse.", rows)


if __name__ == "__main__":
    main()
