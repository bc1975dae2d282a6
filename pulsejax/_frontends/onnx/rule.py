"""The form of a rule."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

DISPUTED = "on which ONNX Runtime and the standard disagree"


class Rule(NamedTuple):
    """`fn` takes a node's inputs in order, with None for a missing one, and its attributes by name.

    Inputs named in `static` arrive as Python numbers or lists. `fn` may also ask for `opset`, for `outputs`, the
    number of them, and for `like`, a static first input as an array. Where it does not support an argument, it
    raises NotImplementedError.
    """

    fn: Callable[..., Any]
    static: str = ""
    settings: str = ""  # the attributes that `fn` takes as **settings

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.fn).parameters)


def require(**settings: tuple[Any, ...]) -> None:
    """Each setting is its value, followed by the values that are supported."""
    for name, (value, *supported) in settings.items():
        if value not in supported:
            raise NotImplementedError(f"{name}={value!r}")


def number(value: Any) -> Any:
    """A static input that may be a scalar or a vector of one."""
    return value[0] if isinstance(value, list) else value
