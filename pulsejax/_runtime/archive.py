"""Files, written atomically. The project's own are NumPy's `.npz`, with a JSON description."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from pulsejax._errors import PulsifyError

Path = str | os.PathLike[str]


def write(path: Path, about: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, about=np.array(json.dumps(about)), **arrays)


def check_target(path: Path) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise PulsifyError(f"expected the path of a file, not {type(path).__name__}.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise PulsifyError(f"cannot write {path}: it is not a regular file.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A crash leaves any earlier file at `path` whole. The new one has its permissions, or else the usual ones."""
    check_target(path)
    target = os.path.realpath(path)
    scratch = os.path.join(os.path.dirname(target), f"{secrets.token_hex(8)}.partial")
    try:
        try:
            file = open(scratch, "xb")
        except OSError as error:
            raise PulsifyError(f"cannot write {path}: {str(error.strerror).lower()}.") from None
        with file:
            if os.path.exists(target):
                shutil.copymode(target, scratch)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(scratch)
        raise
