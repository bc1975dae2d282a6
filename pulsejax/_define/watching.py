"""Checks that run only when someone differentiates."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from pulsejax._errors import Line, PulsifyError, Reason
from pulsejax._ir.monoids import is_inexact


def watched(check: Callable[[], None], x: Any) -> Any:
    """`x`. If it has a tangent, `check` is called, whether or not anything uses the result."""
    if not (isinstance(x, jax.core.Tracer) and is_inexact(x.dtype)):
        return x
    identity = jax.custom_jvp(lambda x: x)

    @functools.partial(identity.defjvp, symbolic_zeros=True)
    def _(xs: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        check()
        return xs[0], tangents[0]

    return identity(x)


def refusing_gradient(line: Line | None, x: Any) -> Any:
    def refuse() -> NoReturn:
        raise PulsifyError(
            "this function has its own derivative and mixes frames, so that derivative cannot be applied per pulse.",
            Reason.GRADIENT,
            [line],
            "Apply it to one frame at a time with lax.map, put the custom derivative on the part that works\n"
            "frame by frame, or differentiate the offline function.",
        )

    return watched(refuse, x)
