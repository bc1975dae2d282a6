"""Make work appear to come from a line of the user's PyTorch code, or from an ONNX node."""

import functools
import types
from collections.abc import Callable
from typing import Any

from pulsejax._errors import Line

_CALL = lambda fn, *args, **kwargs: fn(*args, **kwargs)


@functools.lru_cache(maxsize=8192)
def called_from(line: Line | None) -> Callable[..., Any]:
    """`called_from(line)(fn, *args)` calls `fn` from a frame at `line`.

    JAX notes the stack of each equation, so reports, refusals and tracebacks then name that line.
    """
    if line is None:
        return _CALL
    code = _CALL.__code__.replace(
        co_filename=line.file, co_firstlineno=line.number, co_name=line.function, co_qualname=line.function
    )
    return types.FunctionType(code, {})
