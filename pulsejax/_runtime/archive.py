"""Files: NumPy's `.npz`, with a JSON description, written atomically."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from pulsejax._errors import PulsifyError

Path = str | os.PathLike[str]


def write(path: Path, about: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """A crash leaves any earlier file at `path` whole. The new one has its permissions, or else the usual ones."""
    if not isinstance(path, (str, os.PathLike)):
        raise PulsifyError(f"expected the path of a file, not {type(path).__name__}.")
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise PulsifyError(f"cannot write {path}: it is not a regular file.")
    scratch = os.path.join(os.path.dirname(target), f"{secrets.token_hex(8)}.partial")
    try:
        try:
            file = open(scratch, "xb")
        except OSError as error:
            raise PulsifyError(f"cannot write {path}: {str(error.strerror).lower()}.") from None
        with file:
            if os.path.exists(target):
                shutil.copymode(target, scratch)
            np.savez(file, allow_pickle=False, about=np.array(json.dumps(about)), **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(scratch)
        raise
