"""Large models, each in its own process: time to bind and to compile, peak memory, and SmolLM2's tokens per second."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import codec
import generate
import mimi
import nemotron
import numpy as np
import smollm

from benchmarks import floor, options, process, timing
from benchmarks.models.layers import noise
from benchmarks.report import megabytes, progress, show
from benchmarks.workloads import nbytes
from pulsejax import Model

PROMPT, TOKENS = "Tell a long story about a lighthouse keeper.", 64

# The weights, the call that binds them, and one pulse of input.
Loaded = tuple[Any, Callable[[], Model], np.ndarray]


def mimi_encoder(quick: bool) -> Loaded:
    config, weights = mimi.load()
    return weights, functools.partial(codec.bind_encoder, config, weights), 0.1 * noise(mimi.frame_size(config))


def mimi_decoder(quick: bool) -> Loaded:
    config, weights = mimi.load()
    codes = np.ones((1, config["num_quantizers"]), np.int32)
    return weights, functools.partial(codec.bind_decoder, config, weights), codes


def nemotron_encoder(quick: bool) -> Loaded:
    """The full configuration, with random weights."""
    config = nemotron.Config(num_hidden_layers=1) if quick else nemotron.Config()
    weights = nemotron.random_weights(config)
    return weights, functools.partial(nemotron.bind, weights, config), 0.1 * noise(config.pulse)


def language_model(quick: bool) -> Loaded:
    config, weights = smollm.load()
    return weights, functools.partial(generate.bind_greedy, config, weights, 1024), np.ones(1, np.int32)


LOADERS = {
    "mimi-encode": mimi_encoder,
    "mimi-decode": mimi_decoder,
    "nemotron": nemotron_encoder,
    "smollm": language_model,
}


def start_up(name: str, quick: bool) -> dict[str, str]:
    weights, bind, piece = LOADERS[name](quick)
    model, binding, binding_xla = process.apart_from_xla(bind)
    stream, lowering, stream_xla = process.apart_from_xla(model.stream)
    pushes = [timing.timed(lambda: stream.push(piece))[1] for _ in range(3 if quick else 15)]
    stream.close()
    peak = process.peak_resident()
    return {
        "Model": name,
        "bind, s": f"{binding:.1f}",
        "XLA in bind, s": f"{binding_xla:.1f}",
        "stream(), s": f"{lowering:.1f}",
        "XLA in stream(), s": f"{stream_xla:.1f}",
        "Early pushes, ms": f"{1e3 * np.median(pushes):.1f}",
        "Reading the weights, ms": f"{1e3 * floor.floor(stream._engine.weight_bytes, 0):.1f}",
        "Weights, MB": megabytes(nbytes(weights)),
        "Peak memory, MB": megabytes(peak),
        "Limit, MB": megabytes(2.5 * nbytes(weights) + 1e9),
    }


def generation(quick: bool) -> list[dict[str, str]]:
    import torch
    from transformers import AutoModelForCausalLM

    count, (_, prompt) = 4 if quick else TOKENS, generate.tokenise_chat(smollm.PRETRAINED, PROMPT)
    model = generate.bind_greedy(*smollm.load(), len(prompt) + count)
    torch.set_num_threads(options.cores())
    reference = AutoModelForCausalLM.from_pretrained(smollm.PRETRAINED, dtype=torch.float32).eval()

    @torch.inference_mode()
    def with_cache() -> list[int]:
        """A bare loop, which spares the reference the bookkeeping of `generate`."""
        tokens, piece, cache = [], torch.tensor([prompt]), None
        for _ in range(count):
            result = reference(piece, cache=cache, use_cache=True, logits_to_keep=1)
            piece, cache = result.logits.argmax(-1), result.cache
            tokens.append(piece.item())
        return tokens

    calls = {"pulsejax": lambda: list(generate.generate(model, prompt, count)), "transformers": with_cache}
    if calls["pulsejax"]() != with_cache():
        raise SystemExit("SmolLM2: the greedy tokens differ from the reference's.")
    seconds = timing.race(calls, rounds=1 if quick else 3)
    return [
        {"Runtime": name, "Prompt": str(len(prompt)), "Generated": str(count), "Tokens/s": f"{count / time:.1f}"}
        for name, time in seconds.items()
    ]


def main() -> None:
    args = options.parse(argparse.ArgumentParser(description=__doc__), [*LOADERS, "tokens"])
    rows = []
    for name in (name for name in args.names if name in LOADERS):
        progress(name)
        rows.append(process.alone(start_up, name, args.quick))
    if rows:
        show(
            "Times are apart from XLA's, which has its own columns. The limit is 2.5 times the weights plus 1 GB.", rows
        )
    if "tokens" in args.names:
        show("SmolLM2 in float32, greedy, the prompt's time included.", process.alone(generation, args.quick))


if __name__ == "__main__":
    main()
