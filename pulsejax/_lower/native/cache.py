"""Machine code on disk, so that a second process need not compile it again.

An entry is named by a digest of all that its code was made from, and starts with a digest of that name and the code.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_MOST_BYTES = 2**28
_SUFFIX = ".pulsejax"
_DIGEST_BYTES = 32


def cached(source: str, make: Callable[[], bytes]) -> bytes:
    """A cache that cannot be read or written costs only time."""
    if (folder := _folder()) is None:
        return make()
    path = folder / (hashlib.sha256(source.encode()).hexdigest() + _SUFFIX)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry == _entry(path, entry[_DIGEST_BYTES:]):
            path.touch()
            return entry[_DIGEST_BYTES:]
    code = make()
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=folder, suffix=_SUFFIX, delete=False) as scratch:
            scratch.write(_entry(path, code))
        os.replace(scratch.name, path)
        _trim(folder)
    return code


def _entry(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest() + code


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
        if (room := room - status.st_size) < 0:
            path.unlink()
