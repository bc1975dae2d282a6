"""Suppress steady noise in a recording. The suppressor is written offline, and streamed in 10 ms pieces."""

import argparse
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable

import audio
import jax
import jax.numpy as jnp
import numpy as np
import synthetic
from jax import lax

import pulsejax

PIECE_SECONDS = 0.01
OVERLAP = 4  # frames that cover each sample
SPEECH_SNR = 30.0  # the power ratio of speech to noise that the tracker expects in a bin
NOISE_MEMORY, PRESENCE_MEMORY, SNR_MEMORY = 0.93, 0.95, 0.96  # per frame
SETTLING_FRAMES = 8
LEAST_GAIN = 0.1
TINY = 1e-12


def denoise(wave: jax.Array, hop: int) -> jax.Array:
    """One channel in, one channel out. `hop` is the number of samples in 10 ms."""
    size = OVERLAP * hop
    window = np.sin(np.pi * (np.arange(size, dtype=np.float32) + 0.5) / size)
    padded = jnp.pad(wave, (size - hop, size - 1))
    places = hop * jnp.arange((len(padded) - size) // hop + 1)[:, None] + jnp.arange(size)

    spectrum = jnp.fft.rfft(padded[places] * window)
    power = spectrum.real**2 + spectrum.imag**2
    gain = wiener_gain(power / (track_noise(power) + TINY))
    # Looking one frame ahead opens the gain before an onset.
    gain = jnp.pad(gain, ((1, 1), (0, 0)), "edge")
    gain = 0.25 * gain[:-2] + 0.5 * gain[1:-1] + 0.25 * gain[2:]

    frames = jnp.fft.irfft(spectrum * gain, size) * window * (2 / OVERLAP)
    return jnp.zeros_like(padded).at[places].add(frames)[size - hop : size - hop + len(wave)]


def track_noise(power: jax.Array) -> jax.Array:
    """The noise power in each bin: a running mean that slows down where speech is likely."""

    def update(carry: tuple[jax.Array, ...], frame: jax.Array) -> tuple[tuple[jax.Array, ...], jax.Array]:
        noise, usual_presence, heard = carry
        presence = jax.nn.sigmoid(frame / (noise + TINY) * SPEECH_SNR / (1 + SPEECH_SNR) - np.log1p(SPEECH_SNR))
        usual_presence = PRESENCE_MEMORY * usual_presence + (1 - PRESENCE_MEMORY) * presence
        # Speech that never pauses is louder noise, which the estimate must be able to follow.
        presence = jnp.where(usual_presence > 0.98, jnp.minimum(presence, 0.98), presence)
        # The first frames that are not digital silence set the level.
        heard = jnp.minimum(heard + (frame > TINY), SETTLING_FRAMES)
        weight = jnp.where(heard < SETTLING_FRAMES, 0.4, (1 - NOISE_MEMORY) * (1 - presence))
        noise = noise + jnp.where(frame > TINY, weight, 0) * (frame - noise)
        return (noise, usual_presence, heard), noise

    zeros = jnp.zeros(power.shape[1], power.dtype)
    return lax.scan(update, (zeros, zeros, zeros), power)[1]


def wiener_gain(snr: jax.Array) -> jax.Array:
    """Blending each frame's power-to-noise ratio with the last cleaned frame's keeps the residue from warbling."""

    def update(cleaned: jax.Array, frame: jax.Array) -> tuple[jax.Array, jax.Array]:
        expected = SNR_MEMORY * cleaned + (1 - SNR_MEMORY) * jnp.maximum(frame - 1, 0)
        gain = expected / (1 + expected)
        return gain**2 * frame, jnp.maximum(gain, LEAST_GAIN)

    return lax.scan(update, jnp.zeros(snr.shape[1], snr.dtype), snr)[1]


def piece_size(rate: int) -> int:
    return max(1, round(rate * PIECE_SECONDS))


def denoise_channels(samples: jax.Array, rate: int) -> jax.Array:
    """[time, channels], each channel on its own."""
    return jax.vmap(functools.partial(denoise, hop=piece_size(rate)), in_axes=1, out_axes=1)(samples)


def bind(rate: int, channels: int) -> pulsejax.Model:
    """The suppressor, ready to stream [time, channels] pieces."""
    piece = np.zeros((piece_size(rate), channels), np.float32)
    return pulsejax.pulsify(denoise_channels, len(piece)).bind(piece, rate=rate)


def decibels(signal: np.ndarray, noise: np.ndarray) -> float:
    return float(10 * np.log10(np.mean(signal**2) / np.mean(noise**2)))


def run(blocks: Iterable[np.ndarray], rate: int, channels: int, emit: Callable[[np.ndarray], None]) -> str:
    """Stream the samples, hand each cleaned piece to `emit`, and describe the run."""
    model, hop = bind(rate, channels), piece_size(rate)
    stream, frames, elapsed = model.stream(), 0, 0.0
    for piece in audio.pieces(blocks, hop):
        began = time.perf_counter()
        cleaned = stream.push(piece)
        frames, elapsed = frames + len(piece), elapsed + time.perf_counter() - began
        emit(cleaned)
    emit(stream.close())
    return (
        f"audio: {frames / rate:.2f} s at {rate} Hz, {channels} channel(s)\n"
        f"latency: {1000 * (hop + model.delay) / rate:.0f} ms, the {1000 * hop / rate:.0f} ms piece included\n"
        f"real-time factor: {elapsed * rate / frames:.4f}"
    )


def run_file(source: str, target: str | None) -> None:
    # The input is closed before the output takes its name, since the two may be one file.
    with contextlib.ExitStack() as output, audio.reading(source) as recording:
        blocks, rate, channels = recording.blocks(), recording.rate, recording.channels
        if (first := next(blocks, None)) is None:
            raise SystemExit(f"{source} holds no samples")
        append = output.enter_context(audio.writing(target, rate, channels, recording.subtype))
        report = run(itertools.chain([first], blocks), rate, channels, append)
    print(report)


def demonstrate(rate: int = 16_000) -> None:
    clean = synthetic.voice(5 * rate, rate)[:, None]
    noisy, pieces = clean + synthetic.noise(clean.shape, 0.05), []
    print(run([noisy], rate, 1, pieces.append))
    cleaned, offline = np.concatenate(pieces), jax.jit(denoise_channels, static_argnames="rate")(noisy, rate)
    print(f"largest difference from offline: {np.abs(cleaned - offline).max():.1e}")
    before, after = decibels(clean, noisy - clean), decibels(clean, cleaned - clean)
    print(f"signal to noise: {before:.1f} dB before, {after:.1f} dB after")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", nargs="?", help="a recording (default: a synthetic voice in white noise)")
    parser.add_argument("output", nargs="?", help="where to save the result")
    args = parser.parse_args(argv)
    if args.input is None:
        demonstrate()
    else:
        run_file(args.input, args.output)


if __name__ == "__main__":
    main()
