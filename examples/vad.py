"""Print the stretches of speech in a recording, as the streamed Silero VAD finds them."""

import argparse
from collections.abc import Iterable, Iterator

import audio
import numpy as np
import silero

import pulsejax

FRAME_SECONDS = silero.PULSE / silero.RATE
RELEASE = 0.7  # speech goes on while its probability is above this share of the threshold
LONGEST_PAUSE = 0.1  # seconds
SHORTEST_SPEECH = 0.25


def probabilities(model: pulsejax.Model, blocks: Iterable[np.ndarray]) -> Iterator[float]:
    """Each frame's probability of speech, as soon as its samples have been pushed."""
    stream = model.stream()
    for piece in audio.pieces(blocks, silero.PULSE):
        yield from stream.push(piece).tolist()
    yield from stream.close().tolist()


def segments(frames: Iterable[float], threshold: float = 0.5) -> Iterator[tuple[float, float]]:
    """The start and end of each stretch of speech in seconds, as soon as a pause ends it."""
    start, end = None, 0.0
    for index, probability in enumerate(frames):
        now = (index + 1) * FRAME_SECONDS
        if start is None:
            if probability >= threshold:
                start, end = index * FRAME_SECONDS, now
        elif probability >= RELEASE * threshold:
            end = now
        elif now - end > LONGEST_PAUSE:
            if end - start >= SHORTEST_SPEECH:
                yield start, end
            start = None
    if start is not None and end - start >= SHORTEST_SPEECH:
        yield start, end


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", help="a recording, at any rate and with any number of channels")
    parser.add_argument("--weights", help="silero_vad_16k.safetensors (default: the silero-vad package's copy)")
    parser.add_argument("--threshold", type=float, default=0.5, help="the probability that starts speech (default 0.5)")
    args = parser.parse_args(argv)
    if not 0 < args.threshold < 1:
        raise SystemExit(f"--threshold must be between 0 and 1, not {args.threshold}")

    with audio.reading(args.audio) as recording:
        model, speech = silero.bind(silero.load(args.weights)), 0.0
        for start, end in segments(probabilities(model, recording.mono(silero.RATE)), args.threshold):
            end = min(end, recording.frames / recording.rate)  # the last frame may be partial
            speech += end - start
            print(f"{start:8.2f} s to {end:8.2f} s", flush=True)
    print(f"{speech:.2f} s of speech in {recording.frames / recording.rate:.2f} s")


if __name__ == "__main__":
    main()
