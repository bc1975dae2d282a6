"""Functions that return their argument, and act only when someone differentiates."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pulsejax._errors import Line, PulsifyError, Reason
from pulsejax._ir.monoids import is_inexact


def may_have_tangent(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and is_inexact(x.dtype)


def gated(flag: Any, x: Any) -> Any:
    """`x`, which gets no gradient, not even NaN, unless `flag` is set. That must be one for a whole batch.

    A selection would make reverse mode keep a copy of `x`, which may be all the weights, for every frame.
    """
    return _gated(flag, x) if may_have_tangent(x) else x


@jax.custom_jvp
def _gated(flag: Any, x: Any) -> Any:
    return x


@functools.partial(_gated.defjvp, symbolic_zeros=True)
def _(xs: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    (flag, x), (_, tangent) = xs, tangents
    return x, tangent if isinstance(tangent, SymbolicZero) else lax.select(flag, tangent, lax.full_like(tangent, 0))


def watched(check: Callable[[], None], x: Any) -> Any:
    """`x`. If it has a tangent, `check` is called, whether or not anything uses the result."""
    if not may_have_tangent(x):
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
