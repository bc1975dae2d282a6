"""Time a push on both engines, after checking it against offline, and see where a native step's time goes."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import pulsejax
from benchmarks import options, timing, workloads
from benchmarks.models import amplifier, assorted, enhancer
from benchmarks.models.layers import noise
from benchmarks.report import micros, progress, show
from benchmarks.rows import ROWS
from pulsejax._lower.native.executable import allocate
from pulsejax._runtime.builds import Builds

ENGINES, PULSES, MOST_KERNELS = ("native", "xla"), (1, 8, 256), 16


class Subject(NamedTuple):
    fn: Callable[[Any], Any]
    example: Callable[[int], np.ndarray]
    pulse: int
    streams: int | None = None  # in a pool
    warm_up: int = 12


def from_row(name: str, quick: bool) -> list[Subject]:
    w = ROWS[name].load(quick)
    return [Subject(functools.partial(w.offline, w.weights), w.example, w.pulse, w.batch, w.warm_up)]


def from_amplifier(name: str, quick: bool) -> list[Subject]:
    stacks = amplifier.KINDS[name]
    fn = functools.partial(amplifier.offline, stacks, amplifier.weights(stacks))
    return [Subject(fn, amplifier.example, amplifier.PULSE)]


def from_enhancer(quick: bool) -> list[Subject]:
    return [Subject(functools.partial(enhancer.offline, enhancer.weights()), enhancer.example, enhancer.PULSE)]


def from_assorted(name: str, quick: bool) -> list[Subject]:
    fn, shape = assorted.MODELS[name]()
    return [Subject(fn, lambda frames: noise(frames, *shape), pulse) for pulse in ((8,) if quick else PULSES)]


TUNED = {
    **{name: functools.partial(from_row, name) for name in ROWS},
    **{name: functools.partial(from_amplifier, name) for name in amplifier.KINDS},
    "enhancer": from_enhancer,
}
SUBJECTS = TUNED | {name: functools.partial(from_assorted, name) for name in assorted.MODELS}


def pusher(model: pulsejax.Model, streams: int | None, engine: str) -> Callable[[np.ndarray], np.ndarray]:
    if streams is None:
        return model.stream(engine=engine).push
    pool = model.pool(streams, engine=engine)
    keys = [pool.open() for _ in range(streams)]
    return lambda piece: pool.push(dict.fromkeys(keys, piece))[keys[-1]]


def compare(name: str, subject: Subject, args: argparse.Namespace) -> dict[str, str]:
    x = subject.example(subject.warm_up * subject.pulse)
    pieces, calls, waits = np.split(x, subject.warm_up), {}, {}
    model, binding = timing.timed(lambda: pulsejax.pulsify(subject.fn, subject.pulse).bind(pieces[0]))
    for engine in ENGINES[:1] if args.alone else ENGINES:
        push, waits[engine] = timing.timed(functools.partial(pusher, model, subject.streams, engine))
        found = np.concatenate([push(piece) for piece in pieces])
        if len(found) and not workloads.agrees(found, np.asarray(jax.jit(subject.fn)(x))[: len(found)]):
            raise SystemExit(f"{name} on {engine} differs from the offline function.")
        calls[engine] = timing.feeding(push, pieces)
    seconds = timing.race(calls, timing.rounds(args.quick))
    if args.kernels:
        show(f"{name} at pulse {subject.pulse}: one native call.", kernels(model, pieces[0], subject.streams or 1))
    return {
        "Model": name,
        "Pulse": str(subject.pulse),
        **{engine: micros(spent) for engine, spent in seconds.items()},
        "xla / native": f"{seconds['xla'] / seconds['native']:.2f}" if "xla" in seconds else "",
        "auto": model._engines.choose("auto", subject.streams or 1).name,
        "Bind, s": f"{binding:.1f}",
        **{f"Start {engine}, s": f"{wait:.1f}" for engine, wait in waits.items()},
    }


def kernels(model: pulsejax.Model, piece: np.ndarray, streams: int) -> list[dict[str, str]]:
    """From a build that reads the processor's counter around each kernel, which adds some 20 ns to each."""
    engine: Any = model._engines.named("native")
    with model._planned.settings.live():
        program = engine.program(Builds.step, 1, min(streams, engine.largest_batch()), True)
    arrays = allocate(program.types)
    arrays[program.inputs - 1][...] = piece
    seconds, ticks = timing.mean_time(program.bound(arrays), 0.5), arrays[-1]
    kinds: dict[str, np.ndarray] = {}
    for part, share in zip(program.code.parts, ticks / ticks.sum(), strict=True):
        kinds[part.description] = kinds.get(part.description, 0) + np.array([1, share * seconds, part.cost])
    slowest = sorted(kinds.items(), key=lambda item: -item[1][1])[:MOST_KERNELS]
    return [
        {
            "Kernel": name,
            "Calls": f"{calls:.0f}",
            "us": micros(spent),
            "Estimated slots per ns": f"{cost / spent / 1e9:.1f}",
        }
        for name, (calls, spent, cost) in [*slowest, ("all", sum(kinds.values()))]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="also time each kernel of the native step")
    parser.add_argument("--alone", action="store_true", help="leave XLA out")
    parser.add_argument("--assorted", action="store_true", help="all the models that nothing was tuned to")
    args = options.parse(parser, SUBJECTS, default=[name for name in TUNED if "mimi" not in name])
    rows = []
    for name in assorted.MODELS if args.assorted else args.names:
        for subject in SUBJECTS[name](args.quick):
            rows.append(compare(name, subject, args))
            progress(", ".join(rows[-1].values()))
    show("Microseconds per push.", rows)


if __name__ == "__main__":
    main()
