"""Encode a recording with Mimi and decode it again, 80 ms at a time."""

import argparse
import math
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


def round_trip(encoder: Model, decoder: Model, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the decoded samples. Each pulse passes through both streams before the next one arrives."""
    sender, receiver, pulse = encoder.stream(), decoder.stream(), decoder.out_pulse
    codes, decoded = [], []
    for start in tqdm(range(0, len(samples), pulse), unit="pulse"):
        codes.append(sender.push(samples[start : start + pulse]))
        decoded.append(receiver.push(codes[-1]))
    codes.append(sender.close())
    decoded += [receiver.push(codes[-1]), receiver.close()]
    return np.concatenate(codes), np.concatenate(decoded)[: len(samples)]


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
    samples, rate = audio.read(args.input, config["sampling_rate"])
    if not len(samples):
        raise SystemExit(f"{args.input} holds no samples.")
    codes, decoded = round_trip(bind_encoder(config, weights), bind_decoder(config, weights), samples)
    audio.write(args.output, decoded, rate)
    bit_rate = codes.shape[1] * math.log2(config["codebook_size"]) * rate / mimi.frame_size(config)
    print(f"{args.output}: {len(decoded) / rate:.2f} s from {len(codes)} frames of codes at {bit_rate:.0f} bit/s")


if __name__ == "__main__":
    main()
