"""Programs that are chains and forks of the structural layers."""

import math
from fractions import Fraction

from pulsejax import Reason

from .data import EXTREMES, Data
from .program import Program
from .structure import STREAMABLE, SUMMARIES, UNSTREAMABLE, Layer


def _chained(layers):
    source, rate, block = "{}", Fraction(1), 1
    for layer in layers:
        source, block = layer.source.replace("{}", source), math.lcm(block, (rate / layer.block).denominator)
        rate *= layer.rate
    return Layer(source, rate, block)


def _draw_layers(rng, count, may_fork=True):
    layers = []
    for _ in range(count):
        layer = _draw_fork(rng) if may_fork and rng.random() < 0.1 else rng.choice(STREAMABLE).draw(rng)
        longer = _chained([*layers, layer])
        if longer.block <= 12 and longer.rate <= 6:
            layers.append(layer)
    return layers


def _draw_fork(rng):
    left, right = (_chained(_draw_layers(rng, count, may_fork=False)) for count in (1, rng.randint(0, 1)))
    up, down = (left.rate / right.rate).as_integer_ratio()
    resampling = Layer(f"jnp.repeat({{}}, {up}, 0)", Fraction(up)), Layer(f"{{}}[::{down}]", Fraction(1, down), down)
    right = _chained([right, *(layer for layer in resampling if layer.rate != 1)])
    return Layer(f"join({left.source}, {right.source})", left.rate, math.lcm(left.block, right.block))


def structure(rng):
    layers = _draw_layers(rng, rng.choice([1] * 8 + [2] * 8 + [3] * 3 + [4]))
    program = Program([], is_differentiable=True)
    shape = rng.choice(["frames"] * 7 + ["summary", "cached", "unstreamable"])
    if shape == "summary":
        layers.append(SUMMARIES[0].draw(rng))
    elif shape == "cached":
        layers.insert(rng.randint(0, len(layers)), Layer("causal_attention({})"))
        program.max_length = 64
    elif shape == "unstreamable":
        # A later layer may discard all that needs the whole sequence, so it need not be refused.
        layers.insert(rng.randint(0, len(layers)), UNSTREAMABLE[0].draw(rng))
        program.refusals |= {Reason.FUTURE, Reason.MEMORY}
    if len(layers) == 1 and rng.random() < 0.6:
        dtype = rng.choice(["f32"] * 6 + ["f64", "f16", "bf16", "f8", "c64", "i8", "i32", "u8", "u32", "boolean"])
        program.x = Data(dtype, rng.choice(["normal", *EXTREMES]))
        program.settings = {"enable_x64": True} if dtype == "f64" else {}
    else:
        program.lines.append("x = x @ w + 0.1")
        program.checks_dependence = shape in ("frames", "cached") and rng.random() < 0.5
    program.lines += [f"x = {layer.source.replace('{}', 'x')}" for layer in layers] + ["return x"]
    program.may_stop = not program.x.is_ordinary and (program.mentions("additive") or shape == "summary")
    program.may_limit = program.mentions("resample") or program.mentions("envelope")
    block = _chained(layers).block
    program.pulse = rng.randint(1, 9) if rng.random() < 0.1 else math.lcm(block, rng.choice([1, 2, 4, 4]))
    if program.pulse % block:
        program.refusals.add(Reason.PULSE)
    return program
