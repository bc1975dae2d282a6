"""Replace a file whole, or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

Location = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """A scratch path, which is renamed to `path` if the block ends well. An earlier file's permissions are kept."""
    target = Path(os.path.realpath(path))
    if not os.path.isdir(target.parent):
        raise SystemExit(f"cannot write {path}: no such folder")
    if os.path.exists(target) and not (os.path.isfile(target) and os.access(target, os.W_OK)):
        raise SystemExit(f"cannot write {path}: it is read-only, or not a plain file")
    try:
        # In a private folder the file gets the usual permissions, and nobody reads it early.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            scratch = Path(folder, target.name)
            yield scratch
            with open(scratch, "rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
    except OSError as error:
        raise SystemExit(f"cannot write {path}: {error.strerror}") from None
