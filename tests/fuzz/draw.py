"""From a seed to a program that runs offline."""

import random

import jax

from . import chains, corners, expressions, parallel, reductions

# (kind, generator, share of the draws)
_GENERATORS = [
    ("structure", chains.structure, 27),
    ("positions", expressions.positions, 19),
    ("positions", expressions.late_positions, 7),
    ("positions", expressions.far_positions, 2),
    ("summaries", reductions.summaries, 13),
    ("rankings", reductions.rankings, 3),
    ("fills", reductions.fills, 6),
    ("parallel", parallel.sums_over_the_past, 6),
    ("weights", parallel.any_weights, 4),
    ("parallel", parallel.convolutions_by_fft, 2),
    ("parameters", corners.parameters, 12),
    ("absent", corners.absent, 3),
    ("gradients", corners.gradients, 4),
    ("lengths", corners.lengths, 4),
]


def _runs(program, fn, length):
    try:
        jax.eval_shape(fn, *program.arguments(length))
    except (TypeError, ValueError, IndexError, ZeroDivisionError, OverflowError, NotImplementedError):
        return False
    return True


def choose_generator(seed):
    """The seed's kind of program, and its generator."""
    return random.Random(f"kind {seed}").choices(_GENERATORS, [share for _, _, share in _GENERATORS])[0][:2]


def draw(seed):
    """A program, and its function under `jax.jit`. Few lengths and pulses occur, so that JAX's caches hit."""
    rng, (kind, generate) = random.Random(seed), choose_generator(seed)
    while True:
        program = generate(rng)
        program.kind, program.seed = kind, seed
        interfaces = ["stream"] * 4 + ["steps"] * 4 + ["whole"] * 2
        if program.is_differentiable and program.x.is_ordinary:
            interfaces += ["grad", "grad of steps"]
        program.interface = program.interface or rng.choice(interfaces)
        # Only a live stream runs a second length without compiling again.
        short = [rng.choice([1, 2, 3, 6, 13])] if program.interface == "stream" else []
        lengths = program.lengths or (*short, rng.choice([23, 24, 37, 61]))
        offline = jax.jit(program.function(program.clock))
        with program.configured():
            program.lengths = tuple(n for n in lengths if _runs(program, offline, n))
        if lengths[-1] in program.lengths:
            return program, offline
