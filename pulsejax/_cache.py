"""Results on disk, such as machine code, so that a second process need not make them again.

An entry is named by a digest of all that it was made from, and starts with a digest of that name and its content.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

from pulsejax._version import __version__

_MOST_BYTES = 2**28
_LEAST_BYTES = 2**16  # what an entry counts as, so that the folder stays quick to list
_SUFFIX = ".pulsejax"
_DIGEST_BYTES = 32


def read(source: str) -> bytes | None:
    """A cache that cannot be read or written costs only time."""
    if (path := _path(source)) is not None:
        with contextlib.suppress(OSError):
            entry = path.read_bytes()
            if entry == _entry(path, entry[_DIGEST_BYTES:]):
                path.touch()
                return entry[_DIGEST_BYTES:]
    return None


def write(source: str, content: bytes) -> None:
    if (path := _path(source)) is not None:
        with contextlib.suppress(OSError):
            with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete=False) as scratch:
                scratch.write(_entry(path, content))
            os.replace(scratch.name, path)
            _trim(path.parent)


def remove(source: str) -> None:
    if (path := _path(source)) is not None:
        with contextlib.suppress(OSError):
            path.unlink()


def is_on() -> bool:
    return _folder() is not None


def _path(source: str) -> Path | None:
    folder = _folder()
    return folder and folder / (hashlib.sha256(f"{__version__}\n{source}".encode()).hexdigest() + _SUFFIX)


def _entry(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest() + content


def _folder() -> Path | None:
    """Its code is run, so nobody else may be able to write there."""
    place = os.environ.get("PULSEJAX_CACHE") or platformdirs.user_cache_dir("pulsejax")
    if place == "off":
        return None
    try:
        os.makedirs(place, 0o700, exist_ok=True)
        status = os.stat(place)
    except OSError:
        return None
    is_private = not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return Path(place) if is_private else None


def _trim(folder: Path) -> None:
    """Keep the entries that were used last."""
    room, entries = _MOST_BYTES, [(path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (room := room - max(status.st_size, _LEAST_BYTES)) < 0:
            path.unlink()
