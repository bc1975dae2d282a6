"""One stream for a million pulses: its latency, and its memory at the start and at the end."""

import argparse
import time

import numpy as np

from benchmarks import options, process, timing, workloads
from benchmarks.report import megabytes, micros, progress, show
from benchmarks.workloads import Workload

WARM_UP = 1_000


def soak(workload: Workload, pulses: int) -> dict[str, str]:
    call = timing.feeding(workload.live(), workload.pieces)
    latencies = np.ones(pulses)  # written now, so that its pages do not count as growth
    for _ in range(WARM_UP):
        call()
    start = process.resident()
    for index in range(pulses):
        before = time.perf_counter()
        y = call()
        latencies[index] = time.perf_counter() - before
    end = process.resident()
    if not (y.size and np.isfinite(y).all()):
        raise SystemExit(f"{workload.name}: the last output is empty or not finite.")
    quantiles = {"p50": 0.5, "p99": 0.99, "p99.9": 0.999, "Worst": 1}
    return {
        "Model": workload.name,
        "Pulses": f"{pulses:,}",
        **{f"{name}, us": micros(np.quantile(latencies, share)) for name, share in quantiles.items()},
        "Start, MB": megabytes(start),
        "End, MB": megabytes(end),
        "Growth": f"{end / start - 1:.2%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pulses", type=int, default=1_000_000, help="how many to time (default: %(default)s)")
    args = options.parse(parser, workloads.LOADERS, default=["wavenet"])
    if args.pulses < 1:
        parser.error("--pulses must be at least 1")
    rows = []
    for name in args.names:
        progress(name)
        rows.append(soak(workloads.LOADERS[name](args.quick), min(args.pulses, 2_000) if args.quick else args.pulses))
    show("Latency of `Stream.push`, and the process's resident memory.", rows)


if __name__ == "__main__":
    main()
