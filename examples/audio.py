"""Audio files in and out. These serve scripts: a file that cannot be used ends the program with one line."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np
import soundfile
import soxr

Location = str | os.PathLike[str]


def read_channels(path: Location) -> tuple[np.ndarray, int]:
    """Float32 samples as [time, channels], and their rate."""
    with _opened(path) as file:
        return _next_samples(file, -1), file.samplerate


def read(path: Location, rate: int | None = None) -> tuple[np.ndarray, int]:
    """Mono float32 samples and their rate: `rate` if given, else the file's own."""
    samples, own_rate = read_channels(path)
    mono = samples.mean(1)
    return (mono, own_rate) if rate in (None, own_rate) else (soxr.resample(mono, own_rate, rate), rate)


def read_blocks(path: Location, rate: int, size: int) -> Iterator[np.ndarray]:
    """What `read` gives, in whole blocks of `size` samples, without holding the recording in memory."""
    with _opened(path) as file:
        resampler, pending, ended = soxr.ResampleStream(file.samplerate, rate, 1), np.zeros(0, np.float32), False
        while not ended:
            mono = _next_samples(file, size).mean(1)
            ended = len(mono) < size
            pending = np.concatenate([pending, resampler.resample_chunk(mono, last=ended)])
            whole, pending = np.split(pending, [len(pending) // size * size])
            yield from whole.reshape(-1, size)


def write(path: Location, samples: np.ndarray, rate: int) -> None:
    """Save [time] or [time, channels] samples in the format that the extension names."""
    try:
        soundfile.write(path, np.asarray(samples), rate)
    except TypeError:
        raise SystemExit(f"cannot write {path}: give it an audio extension such as .wav or .flac") from None
    except soundfile.LibsndfileError as error:
        folder_exists = os.path.isdir(os.path.dirname(path) or ".")
        raise SystemExit(f"cannot write {path}: {error.error_string if folder_exists else 'no such folder'}") from None


@contextlib.contextmanager
def _opened(path: Location) -> Iterator[soundfile.SoundFile]:
    if not os.path.exists(path):
        raise SystemExit(f"cannot read {path}: no such file")
    try:
        with soundfile.SoundFile(path) as file:
            yield file
    except (soundfile.LibsndfileError, TypeError):  # TypeError: headerless .raw, whose rate is unknown
        raise SystemExit(f"cannot read {path}: damaged, or not an audio file such as WAV, FLAC, Ogg or MP3") from None


def _next_samples(file: soundfile.SoundFile, count: int) -> np.ndarray:
    samples = file.read(count, dtype="float32", always_2d=True)
    if not np.isfinite(samples).all():
        raise SystemExit(f"cannot read {file.name}: it holds NaN or infinite samples")
    return samples
