"""Imported models: the time to bind small ones of `transformers`, and Mimi from PyTorch against its JAX port."""

import argparse
import functools
import sys
from pathlib import Path

import codec
import mimi
import numpy as np

from benchmarks import options, process, timing
from benchmarks.models.layers import noise
from benchmarks.report import progress, show
from pulsejax import from_torch, pulsify

sys.path.append(str(Path(__file__).parent.parent / "tests" / "frontends"))


def binding(name: str) -> dict[str, str]:
    """From `from_torch` on, with the comparisons that a first use makes."""
    from published import CASES

    case = CASES[name]()
    in_axes = (case.axis, *[None] * len(case.rest))
    bind = lambda: pulsify(from_torch(case.module), case.pulse, in_axes=in_axes, **case.options).bind(
        case.x, *case.rest
    )
    _, outside, inside = process.apart_from_xla(bind)
    return {"Model": name, "bind, s": f"{outside + inside:.1f}", "Of that in XLA, s": f"{inside:.1f}"}


def against_the_port(direction: str, quick: bool) -> dict[str, str]:
    from transformers import MimiModel

    (config, weights), module = mimi.load(), MimiModel.from_pretrained(mimi.PRETRAINED)
    if direction == "encode":
        port, piece = codec.bind_encoder(config, weights), 0.1 * noise(mimi.frame_size(config))
        batched = piece[None, None]
    else:
        port, piece = codec.bind_decoder(config, weights), np.ones((1, config["num_quantizers"]), np.int32)
        batched = piece.T[None]
    pulsed = pulsify(from_torch(getattr(module, direction)), batched.shape[2], in_axes=2)
    model, binding_time = timing.timed(lambda: pulsed.bind(batched))
    pushes = {
        "imported": functools.partial(model.stream().push, batched),
        "port": functools.partial(port.stream().push, piece),
    }
    for push in list(pushes.values()) * 8:  # past the shortest length that streams
        push()
    seconds = timing.race(pushes, timing.rounds(quick), seconds=0.3)
    return {
        "Mimi": direction,
        "bind, s": f"{binding_time:.1f}",
        "from_torch, ms": f"{1e3 * seconds['imported']:.2f}",
        "JAX port, ms": f"{1e3 * seconds['port']:.2f}",
        "Ratio": f"{seconds['imported'] / seconds['port']:.2f}",
    }


def main() -> None:
    args = options.parse(argparse.ArgumentParser(description=__doc__), ["bind", "mimi"])
    if "bind" in args.names:
        from published import CASES

        rows = []
        for name in list(CASES)[: 1 if args.quick else None]:
            progress(name)
            rows.append(process.alone(binding, name))
        show("Small configurations, each in a new process.", rows)
    if "mimi" in args.names:
        rows = [process.alone(against_the_port, direction, args.quick) for direction in ("encode", "decode")]
        show("Published weights, per pulse of 80 ms.", rows)


if __name__ == "__main__":
    main()
