"""`from_torch` and `from_onnx`. Each imports its library when it is first called."""

import os
from typing import Any

from pulsejax._frontends.imported import Imported


def from_torch(module: Any) -> Imported:
    """A PyTorch module as a JAX function of the same arguments, which is also a pytree of its weights.

    `module` is a `torch.nn.Module` in evaluation mode, a method of one such as `codec.encode`, or a
    `torch.export.ExportedProgram`. It is left as it was. Needs the `torch` extra.
    """
    from pulsejax._frontends.torch.module import imported

    return imported(module)


def from_onnx(path: str | os.PathLike[str] | Any) -> Imported:
    """An ONNX file as a JAX function of its graph's inputs, in order, which is also a pytree of its weights.

    `path` may also be an `onnx.ModelProto`. Several outputs come as a tuple. Needs the `onnx` extra.
    """
    from pulsejax._frontends.onnx.model import imported

    return imported(path)
