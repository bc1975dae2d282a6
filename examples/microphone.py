"""Play the microphone back with its noise suppressed, from an audio callback. Wear headphones."""

import argparse
import contextlib
import itertools
import time

import audio
import denoise
import numpy as np


class Callback:
    """A `sounddevice` callback. All compiling is done before the first call."""

    def __init__(self, rate: int, channels: int) -> None:
        model = denoise.bind(rate, channels)
        self.stream, self.rate, self.block = model.stream(), rate, denoise.piece_size(rate)
        # The device wants a block out for every block in, so silence plays until the first samples are final.
        self.queue = np.zeros((model.delay, channels), np.float32)
        self.blocks, self.dropouts, self.slowest = 0, 0, 0.0

    def __call__(self, heard: np.ndarray, played: np.ndarray, frames: int, clock: object, status: object) -> None:
        began = time.perf_counter()
        played[:], self.queue = np.split(np.concatenate([self.queue, self.stream.push(heard)]), [frames])
        self.blocks += 1
        self.dropouts += bool(status)
        self.slowest = max(self.slowest, time.perf_counter() - began)

    def summary(self) -> str:
        return (
            f"{self.blocks} blocks of {1000 * self.block / self.rate:.0f} ms, "
            f"the slowest took {1000 * self.slowest:.2f} ms, {self.dropouts} dropouts"
        )


def run_device(rate: int, seconds: float) -> Callback:
    stand_in = "Give a recording to stand in for it: microphone.py IN [OUT]"
    try:
        import sounddevice  # here, because the stand-in must run without PortAudio
    except (ImportError, OSError) as error:
        raise SystemExit(f"cannot use the microphone: {error}. {stand_in}") from None
    callback = Callback(rate, channels=1)
    try:
        with sounddevice.Stream(rate, callback.block, channels=1, dtype="float32", callback=callback) as device:
            print("listening; Ctrl-C stops", flush=True)
            deadline = time.monotonic() + seconds
            with contextlib.suppress(KeyboardInterrupt):
                while device.active and time.monotonic() < deadline:
                    time.sleep(0.05)
    except sounddevice.PortAudioError as error:
        raise SystemExit(f"cannot use the microphone: {error}. {stand_in}") from None
    return callback


def run_file(source: str, target: str | None) -> Callback:
    """Call back as a device would, without waiting. Silence follows the recording until all of it has played."""
    with contextlib.ExitStack() as output, audio.reading(source) as recording:
        play = output.enter_context(audio.writing(target, recording.rate, recording.channels, recording.subtype))
        callback = Callback(recording.rate, recording.channels)
        blocks = itertools.chain(recording.blocks(), [np.zeros_like(callback.queue)])
        for piece in audio.pieces(blocks, callback.block):
            heard = np.pad(piece, ((0, callback.block - len(piece)), (0, 0)))
            played = np.empty_like(heard)
            callback(heard, played, callback.block, None, None)
            play(played[: len(piece)])
    return callback


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", nargs="?", help="a recording that stands in for the microphone")
    parser.add_argument("output", nargs="?", help="a file that stands in for the speaker")
    parser.add_argument("--rate", type=int, default=48_000, help="the device's sample rate (default 48000)")
    parser.add_argument("--seconds", type=float, default=np.inf, help="how long to listen (default: until Ctrl-C)")
    args = parser.parse_args(argv)
    if args.rate < 1:
        raise SystemExit(f"--rate must be positive, not {args.rate}")
    callback = run_device(args.rate, args.seconds) if args.input is None else run_file(args.input, args.output)
    print(callback.summary())


if __name__ == "__main__":
    main()
