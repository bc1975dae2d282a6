"""Audio files in and out. These serve scripts: a file that cannot be used ends the program with one line."""

import os

import numpy as np
import soundfile
import soxr

Location = str | os.PathLike[str]


def read_channels(path: Location) -> tuple[np.ndarray, int]:
    """Float32 samples as [time, channels], and their rate."""
    if not os.path.exists(path):
        raise SystemExit(f"cannot read {path}: no such file")
    try:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (soundfile.LibsndfileError, TypeError):  # TypeError: headerless .raw, whose rate is unknown
        raise SystemExit(f"cannot read {path}: not an audio file such as WAV, FLAC, Ogg or MP3") from None
    if not np.isfinite(samples).all():
        raise SystemExit(f"cannot read {path}: it holds NaN or infinite samples")
    return samples, rate


def read(path: Location, rate: int | None = None) -> tuple[np.ndarray, int]:
    """Mono float32 samples and their rate: `rate` if given, else the file's own."""
    samples, own_rate = read_channels(path)
    mono = samples.mean(1)
    return (mono, own_rate) if rate in (None, own_rate) else (soxr.resample(mono, own_rate, rate), rate)


def write(path: Location, samples: np.ndarray, rate: int) -> None:
    """Save [time] or [time, channels] samples in the format that the extension names."""
    try:
        soundfile.write(path, np.asarray(samples), rate)
    except TypeError:
        raise SystemExit(f"cannot write {path}: give it an audio extension such as .wav or .flac") from None
    except soundfile.LibsndfileError as error:
        folder_exists = os.path.isdir(os.path.dirname(path) or ".")
        raise SystemExit(f"cannot write {path}: {error.error_string if folder_exists else 'no such folder'}") from None
