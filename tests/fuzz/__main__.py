"""Check the random programs of seeds START to STOP against their offline results.

A wrong result, a hang, an abort or an exception other than PulsifyError is a failure, and makes the exit code 1.
A refusal that the program does not predict is counted as needless. To see one seed again, run SEED alone.
"""

import argparse
import collections
import concurrent.futures
import os
import queue
import sys

from . import quick
from .verdicts import FAILURES, Verdict
from .worker import Worker


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int, nargs="?")
    parser.add_argument("--jobs", type=int, default=1, help="processes side by side")
    parser.add_argument("--kinds", nargs="+", help="check only these kinds of program, such as summaries")
    parser.add_argument("--path", help="a folder that holds the pulsejax to test")
    parser.add_argument("--patience", type=float, default=90, help="seconds until a program counts as hung")
    parser.add_argument("--optimised", action="store_true", help="compile as for real use, which is slower")
    parser.add_argument("--engine", choices=["native", "xla", "exports"], help="default: each that can run")
    parser.add_argument("--verbose", action="store_true", help="print every program")
    return parser.parse_args()


def _check_all(args):
    def new_worker(optimised):
        return Worker(args.patience, [] if optimised else quick.FLAGS, args.kinds, args.engine)

    idle = queue.SimpleQueue()
    for _ in range(args.jobs):
        idle.put(new_worker(args.optimised))

    def check(seed):
        worker = idle.get()
        try:
            result = worker.check(seed)
            if result and not args.optimised and (result.verdict is Verdict.ABORT or "INTERNAL" in result.detail):
                # XLA has faults that only the quick flags reach.
                result = (plain := new_worker(optimised=True)).check(seed)
                plain.stop()
            return result
        finally:
            idle.put(worker)

    with concurrent.futures.ThreadPoolExecutor(args.jobs) as threads:
        yield from filter(None, threads.map(check, range(args.start, args.stop or args.start + 1)))
    while not idle.empty():
        idle.get().stop()


def _summary(results):
    def tally(names):
        return ", ".join(f"{count} {name}" for name, count in collections.Counter(names).most_common()) or "none"

    seconds = sum(r.cpu_seconds for r in results) / max(len(results), 1)
    return (
        f"{len(results)} programs, {seconds:.2f} s of CPU each: {tally(r.verdict.value for r in results)}\n"
        f"  failures: {tally(r.kind for r in results if r.verdict in FAILURES)}\n"
        f"  needless refusals: {tally(r.kind for r in results if r.verdict is Verdict.NEEDLESSLY_REFUSED)}"
    )


def main():
    args = _arguments()
    if args.path:
        sys.path.insert(0, os.path.abspath(args.path))
    # On a GPU, workers share the memory, and float32 products must not be rounded further.
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    os.environ["PULSEJAX_CACHE"] = "off"
    results = []
    for r in _check_all(args):
        results.append(r)
        if args.verbose or r.verdict not in (Verdict.EXACT, Verdict.REFUSED, Verdict.NOT_EXPORTED):
            print(f"seed {r.seed} {r.verdict.value} ({r.kind}, {r.cpu_seconds:.1f} s): {r.detail}", flush=True)
            print(r.source, flush=True)
        if len(results) % 250 == 0:
            print(f"up to seed {r.seed}: {_summary(results)}", flush=True)
    print(_summary(results))
    return 1 if any(r.verdict in FAILURES for r in results) else 0


if __name__ == "__main__":
    sys.exit(main())
