"""Files: NumPy's `.npz`, with a JSON description, written atomically."""

import json
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

Path = str | os.PathLike[str]


def write(path: Path, about: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """A crash leaves any earlier file at `path` whole."""
    path = os.path.realpath(path)
    handle, scratch = tempfile.mkstemp(dir=os.path.dirname(path), prefix=os.path.basename(path), suffix=".partial")
    try:
        with os.fdopen(handle, "wb") as file:
            np.savez(file, allow_pickle=False, about=np.array(json.dumps(about)), **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, path)
    except BaseException:
        os.unlink(scratch)
        raise
