"""Encode a recording with Mimi and decode it again, 80 ms at a time."""

import argparse
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial

import audio
import mimi
import numpy as np
from checkpoint import CheckpointError, Config, Weights
from tqdm import tqdm

from pulsejax import Model, pulsify


def bind_encoder(config: Config, weights: Weights) -> Model:
    samples = np.zeros(mimi.frame_size(config), np.float32)
    return pulsify(partial(mimi.encode, config), pulse=len(samples), in_axes=(None, 0)).bind(weights, samples)


def bind_decoder(config: Config, weights: Weights) -> Model:
    codes = np.zeros((1, config["num_quantizers"]), np.int32)
    return pulsify(partial(mimi.decode, config), pulse=1, in_axes=(None, 0)).bind(weights, codes)


def round_trip(encoder: Model, decoder: Model, blocks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each pulse's codes and decoded samples. It passes through both streams before the next one arrives."""
    sender, receiver, owed = encoder.stream(), decoder.stream(), 0
    for piece in tqdm(audio.pieces(blocks, decoder.out_pulse), unit=" pulses"):
        codes = sender.push(piece)
        decoded = receiver.push(codes)
        owed += len(piece) - len(decoded)
        yield codes, decoded
    codes = sender.close()
    yield codes, np.concatenate([receiver.push(codes), receiver.close()])[:owed]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", help="an audio file of any rate; channels are mixed down")
    parser.add_argument("output", help="where to write the decoded audio, at the model's rate")
    parser.add_argument("--model", default=mimi.PRETRAINED, help="hub name or folder (default: %(default)s)")
    parser.add_argument("--codebooks", type=int, help="use only this many, for a lower bit rate (default: all)")
    args = parser.parse_args(argv)
    try:
        config, weights = mimi.load(args.model)
    except CheckpointError as error:
        raise SystemExit(str(error)) from None
    if args.codebooks is not None:
        if not 1 <= args.codebooks <= config["num_quantizers"]:
            raise SystemExit(f"--codebooks must be from 1 to {config['num_quantizers']}, not {args.codebooks}.")
        config["num_quantizers"] = args.codebooks
    rate, frames, samples = config["sampling_rate"], 0, 0
    with contextlib.ExitStack() as output, audio.reading(args.input) as recording:
        append = output.enter_context(audio.writing(args.output, rate, 1, recording.subtype))
        blocks = filter(len, recording.mono(rate))
        if (first := next(blocks, None)) is None:
            raise SystemExit(f"{args.input} holds no samples.")
        encoder, decoder = bind_encoder(config, weights), bind_decoder(config, weights)
        for codes, decoded in round_trip(encoder, decoder, itertools.chain([first], blocks)):
            append(decoded)
            frames, samples = frames + len(codes), samples + len(decoded)
    bit_rate = config["num_quantizers"] * math.log2(config["codebook_size"]) * rate / mimi.frame_size(config)
    print(f"{samples / rate:.2f} s from {frames} frames of codes at {bit_rate:.0f} bit/s")


if __name__ == "__main__":
    main()
