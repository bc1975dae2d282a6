"""Audio files in and out, in blocks. These serve scripts: a file that cannot be used ends the program with one line."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import files
import numpy as np
import soundfile
import soxr
from files import Location

BLOCK = 4096  # frames at a time. One very large write crashes the Vorbis encoder.
FORMATS = {"AIF": "AIFF", "AIFC": "AIFF", "OGA": "OGG", "OPUS": "OGG"}  # extensions that are not a format's name
UNCLIPPED = {"FLOAT", "DOUBLE", "VORBIS", "OPUS", "MPEG_LAYER_III"}  # these hold samples beyond full scale
DEEP = {"PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ALAC_20", "ALAC_24", "ALAC_32"}


class _Sequential(soundfile.SoundFile):
    """soundfile seeks after each read if it can, which garbles MP3 and fails on FLAC of unknown length."""

    def seekable(self) -> bool:
        return False


class Recording:
    """An open file, to be read once from start to end. `frames` counts those read so far."""

    def __init__(self, file: soundfile.SoundFile, path: Location) -> None:
        self._file, self._path = file, path
        self.rate, self.channels, self.subtype, self.frames = file.samplerate, file.channels, file.subtype, 0

    def blocks(self) -> Iterator[np.ndarray]:
        """Float32 samples as [time, channels]."""
        while True:
            count = min(BLOCK, self._file.frames - self.frames)  # a tag may follow the last sample
            try:
                samples = self._file.read(count, dtype="float32", always_2d=True)
            except soundfile.LibsndfileError:
                raise SystemExit(f"cannot read {self._path}: damaged after {self.frames / self.rate:.1f} s") from None
            if not len(samples):
                return
            if not np.isfinite(samples).all():
                raise SystemExit(f"cannot read {self._path}: it holds NaN or infinite samples")
            self.frames += len(samples)
            yield samples

    def mono(self, rate: int) -> Iterator[np.ndarray]:
        """The channels' mean, resampled to `rate`."""
        resampler = soxr.ResampleStream(self.rate, rate, 1)
        for samples in self.blocks():
            yield samples.mean(1) if rate == self.rate else resampler.resample_chunk(samples.mean(1))
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


@contextlib.contextmanager
def reading(path: Location) -> Iterator[Recording]:
    try:
        file = _Sequential(_native(path))
    except (soundfile.LibsndfileError, TypeError):  # TypeError: headerless .raw, whose rate is unknown
        if not os.path.exists(path):
            raise SystemExit(f"cannot read {path}: no such file") from None
        if not os.access(path, os.R_OK):
            raise SystemExit(f"cannot read {path}: permission denied") from None
        raise SystemExit(f"cannot read {path}: damaged, or not an audio file such as WAV, FLAC, Ogg or MP3") from None
    with file:
        yield Recording(file, path)


@contextlib.contextmanager
def writing(
    path: Location | None, rate: int, channels: int, subtype: str | None = None
) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that appends samples to a new file, which takes the place of `path` once it is complete.

    The extension names the format. Samples are stored as `subtype` if it allows that. Without a path they are dropped.
    """
    if path is None:
        yield lambda samples: None
        return
    container, subtype = _encoding(path, subtype)
    clipped = 0

    def append(samples: np.ndarray) -> None:
        nonlocal clipped
        if subtype not in UNCLIPPED:
            clipped += np.count_nonzero(np.abs(samples) > 1)
            samples = np.clip(samples, -1, 1)
        for start in range(0, len(samples), BLOCK):
            file.write(samples[start : start + BLOCK])

    with files.replacing(path) as scratch:
        try:
            with _Sequential(_native(scratch), "w", rate, channels, subtype, format=container) as file:
                yield append
        except soundfile.LibsndfileError as error:
            wanted = f"{channels} channel(s) of {subtype} at {rate} Hz"
            raise SystemExit(f"cannot write {path} ({wanted}): {error.error_string}") from None
    if clipped:
        print(f"{path}: {clipped} samples were clipped to fit {subtype}", file=sys.stderr)


def pieces(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same frames, `size` at a time. Only the last piece may be shorter."""
    pending = None
    for block in blocks:
        pending = block if pending is None else np.concatenate([pending, block])
        while len(pending) >= size:
            yield pending[:size]
            pending = pending[size:]
    if pending is not None and len(pending):
        yield pending


def read(path: Location, rate: int | None = None) -> tuple[np.ndarray, int]:
    """A whole recording as mono float32 samples, and their rate: `rate` if given, else the file's own."""
    with reading(path) as recording:
        rate = rate or recording.rate
        return np.concatenate(list(recording.mono(rate))), rate


def read_blocks(path: Location, rate: int, size: int) -> Iterator[np.ndarray]:
    """What `read` gives, in whole blocks of `size` samples, without holding the recording in memory."""
    with reading(path) as recording:
        yield from (piece for piece in pieces(recording.mono(rate), size) if len(piece) == size)


def write(path: Location, samples: np.ndarray, rate: int) -> None:
    """Save [time] or [time, channels] samples in the format that the extension names."""
    with writing(path, rate, 1 if samples.ndim == 1 else samples.shape[1]) as append:
        append(np.asarray(samples))


def _encoding(path: Location, wanted: str | None) -> tuple[str, str]:
    """The container that the extension names, and its sample format that is nearest to `wanted`."""
    extension = Path(path).suffix[1:].upper()
    container = FORMATS.get(extension, extension)
    if container not in soundfile.available_formats().keys() - {"RAW", "SD2"}:  # no header, or one in a second file
        raise SystemExit(f"cannot write {path}: give it an audio extension such as .wav or .flac")
    if extension == "OPUS":
        return container, "OPUS"
    # libsndfile reads MPEG audio of any layer, also inside WAV, but only writes layer III on its own.
    kept = [wanted] if wanted and not wanted.startswith("MPEG") else []
    deep = ["PCM_24"] if wanted in DEEP else []
    fitting = (subtype for subtype in kept + deep if soundfile.check_format(container, subtype))
    return container, next(fitting, soundfile.default_subtype(container))


def _native(path: Location) -> str | bytes:
    """soundfile cannot encode a name that is not valid UTF-8, and on Windows it needs text."""
    return os.fspath(path) if sys.platform == "win32" else os.fsencode(path)
