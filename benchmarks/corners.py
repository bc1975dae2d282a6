"""Every kind of operation at several widths, pulses and layouts against its floor, worst first."""

import argparse
import itertools
import math

import jax
import numpy as np

from benchmarks import floor, flops, options, timing
from benchmarks.corner_cases import FAMILIES, Case
from benchmarks.models.layers import noise
from benchmarks.report import micros, progress, show
from benchmarks.workloads import agrees, nbytes
from pulsejax import Model, PulsifyError, pulsify

WIDTHS, PULSES = (32, 512), (1, 8, 256)
CHECKED_PULSES = 3
LONGEST_KERNEL = 129  # frames


def example(case: Case, frames: int) -> np.ndarray:
    return noise(*case.shape(frames))


def checked_pieces(case: Case, model: Model, pulse: int) -> list[np.ndarray]:
    x, stream = example(case, CHECKED_PULSES * pulse), model.stream()
    pieces = [np.ascontiguousarray(piece) for piece in np.split(x, CHECKED_PULSES, case.axis)]
    parts = [*map(stream.push, pieces), stream.close()]
    found = parts[-1] if model.out_axes is None else np.concatenate(parts, model.out_axes)
    if not agrees(found, np.asarray(jax.jit(case.fn)(case.weights, x))):
        raise SystemExit(f"{case.name}, pulse {pulse}: the stream differs from the offline function.")
    return pieces


def push_time(case: Case, model: Model, pulse: int, quick: bool) -> float:
    pieces, stream = checked_pieces(case, model, pulse), model.stream()
    call = timing.feeding(stream.push, pieces)
    if case.max_length is None:
        stream.push(example(case, pulse * math.ceil((case.keys or 1) / pulse)))  # fills the window
        return timing.race({0: call}, rounds=1 if quick else 3, seconds=0.02)[0]
    return float(np.mean([timing.timed(call)[1] for _ in range(case.max_length // pulse)]))


def least_time(case: Case, pulse: int) -> float:
    """A step must read the weights, its input and the visible keys and values."""
    size = nbytes(case.weights) + example(case, pulse).nbytes
    if case.keys:
        width = case.frame[0]
        size, work = size + 2 * 4 * case.keys * width, 2 * pulse * width * (3 * width + 2 * case.keys)
    else:
        abstract = lambda frames: jax.ShapeDtypeStruct(case.shape(frames), np.float32)
        work = flops.per_pulse(case.fn, case.weights, abstract, pulse, after=math.ceil(LONGEST_KERNEL / pulse))
    return floor.floor(size, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS, help="channels (default: %(default)s)")
    parser.add_argument("--pulses", type=int, nargs="+", default=PULSES, help="frames or hops (default: %(default)s)")
    parser.add_argument("--match", default="", help="only the cases whose names contain this")
    args = options.parse(parser, FAMILIES)
    if min(args.pulses) < 1 or any(width < 4 or width % 4 for width in args.widths):
        parser.error("--pulses must be positive, and --widths positive multiples of 4")
    widths, pulses = (args.widths[:1], args.pulses[-1:]) if args.quick else (args.widths, args.pulses)
    ranked = []
    for family, width, hops in itertools.product(args.names, widths, pulses):
        progress(f"{family}, width {width}, pulse {hops}")
        for case in (case for case in FAMILIES[family](width) if args.match in case.name):
            pulse = hops * case.hop
            row = {"Family": family, "Case": case.name, "Width": width, "Pulse": pulse}
            pulsed = pulsify(case.fn, pulse, in_axes=(None, case.axis), max_length=case.max_length)
            try:
                model = pulsed.bind(case.weights, example(case, pulse))
            except PulsifyError as error:
                progress(f"  {case.name} is refused: {error}")
                ranked.append((math.inf, row | {"Push, us": "refused"}))
                continue
            seconds, least = push_time(case, model, pulse, args.quick), least_time(case, pulse)
            times = {"Push, us": micros(seconds), "Floor, us": micros(least), "Over floor": f"{seconds / least:.1f}"}
            ranked.append((seconds / least, row | times))
    if not ranked:
        raise SystemExit(f"no case's name contains {args.match!r}.")
    rows = [row for _, row in sorted(ranked, key=lambda pair: -pair[0])]
    show("`Stream.push` of one pulse. The floor counts no pointwise work and no FFT.", rows)


if __name__ == "__main__":
    main()
