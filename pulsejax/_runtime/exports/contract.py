"""How an exported stream keeps the contract by itself: which frames are real, and what is checked beforehand."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._define.arrays import along
from pulsejax._errors import PulsifyError, Reason
from pulsejax._events import Coordinates
from pulsejax._ir.steps import Flag
from pulsejax._lower.flat.graphs import Unsupported, blaming
from pulsejax._lower.rings import MOST_PULSES
from pulsejax._runtime.limits import MOST_LENGTH
from pulsejax._runtime.planned import Output, Planned
from pulsejax._runtime.progress import stage

_FURTHER_LENGTHS = 32  # of each kind


def check_exportable(planned: Planned) -> None:
    planned.check_recalled()
    if planned.signature.blank:
        raise PulsifyError(
            "pulsejax cannot yet export a model whose first step has a size of its own.",
            Reason.NO_RULE,
            advice=f"Leave out lead, put {planned.signature.blank * planned.unit} frames in front of the input,\n"
            "and let the function drop them.",
        )
    if planned.callbacks:
        raise PulsifyError(
            "this model calls back into Python, which an exported program cannot do.",
            Reason.EFFECT,
            [planned.callbacks[0].line],
            "Remove the callback or the debug print, or serve the model with model.stream().",
        )


def check_lengths(planned: Planned) -> None:
    """No `close` will trace the function, so any sign that its Python looks at the length is a refusal."""
    limit, pulse, first = planned.plan.limit, planned.plan.pulse, planned.plan.domain.shortest
    problem = "an exported stream cannot check Python on the length, and this function runs another program"
    if limit and limit.is_branch:
        advice = f"Remove the branch, or bind with max_length={planned.max_length} to export the part up to there."
        raise PulsifyError(f"{problem} past {planned.max_length} frames.", Reason.TRACE, [limit.line], advice)
    # Every remainder, and whole pulses, at which sizes in floats round the wrong way.
    wishes = [first + k for k in range(_FURTHER_LENGTHS)] + [
        pulse * (first // pulse + k) for k in range(1, 1 + _FURTHER_LENGTHS)
    ]
    with stage("tracing the function at more lengths"), planned.settings.as_bound():
        if not planned.is_unchanged():
            advice = "Pass what changes as an array argument, or bind again."
            raise PulsifyError(
                "the function has changed since bind, so it cannot be checked.", Reason.TRACE, advice=advice
            )
        for length in sorted({planned.length_near(wish) for wish in wishes} | planned.odd_lengths):
            try:
                planned.confirm_example(length)
            except PulsifyError as error:
                raise PulsifyError(
                    f"{problem} at {planned.signature.frames(length)} frames.",
                    Reason.TRACE,
                    error.lines,
                    "Remove the branch on the length, and compute sizes with integers (//), which do not round.",
                ) from None


@contextlib.contextmanager
def exporting(planned: Planned, what: str) -> Iterator[None]:
    """Around the work for `what`, such as "an ONNX file"."""
    check_exportable(planned)
    check_lengths(planned)
    try:
        with stage("exporting"), planned.compiling, planned.settings.live(), blaming(planned.graph):
            yield
    except Unsupported as error:
        advice = "Write it with other operations, keep it outside the function, or use model.export, which needs JAX."
        raise PulsifyError(f"{what} cannot hold {error.what}.", Reason.NO_RULE, error.lines, advice) from None


def rates(planned: Planned) -> dict[str, Any]:
    ports, outputs = planned.signature.ports, planned.outputs
    return {
        "in_axes": [port.axis for port in ports],
        "pulse": [port.unit * planned.plan.pulse for port in ports],
        "out_axes": [out.axis for out in outputs],
        "out_pulse": [out.rate for out in outputs],
        "delay": [out.delay for out in outputs],
        "min_length": planned.min_length,
        "max_length": planned.max_length,
    }


class Real(NamedTuple):
    """Of `frames`, those from `start` to `stop` are real. Events are listed along axis 0, as one output's frames."""

    frames: Any
    start: Any
    stop: Any


def real_frames(planned: Planned, clock: Any, flags: Any, results: Sequence[Any], rest: Any = None) -> list[Real]:
    """For each output that has a time axis, after a step from `clock`, or after an end with `rest`."""
    found = []
    for out, y in zip(planned.outputs, results, strict=True):
        if out.axis is None:
            continue
        size = y.shape[out.axis]
        start: Any = np.int32(0)
        if out.delay:  # a late clock would overflow
            start = jnp.clip(out.delay - jnp.minimum(clock, -(-out.delay // out.rate)) * out.rate, 0, size)
        stop = np.int32(size) if rest is None else jnp.clip(planned.owed(out, clock, rest), start, size)
        real = Real(y, start, jnp.where(flags == 0, stop, start))
        found.append(_listed(out, real, clock) if out.listing else real)
    return found


def with_position_check(planned: Planned, clock: Any, flags: Any) -> Any:
    """`nonzero` gives positions in 32 bits, from a clock that would otherwise step back."""
    plan = planned.plan
    for out in planned.outputs:
        if isinstance(out.listing, Coordinates):
            most = min(plan.clock.horizon, MOST_LENGTH // out.rate) - plan.end_tick().width - 2 * MOST_PULSES
            flags = jnp.where(clock >= most, flags | int(Flag.TOO_LONG), flags)
    return flags


def _listed(out: Output, real: Real, clock: Any) -> Real:
    assert out.listing is not None and out.axis is not None
    y, positions = real.frames, np.arange(real.frames.shape[out.axis], dtype=np.int32)
    is_real = along((positions >= real.start) & (positions < real.stop), out.axis, y)
    events, count = out.listing.padded(jnp.where(is_real, y, jnp.zeros((), y.dtype)))
    if isinstance(out.listing, Coordinates):
        events += np.eye(y.ndim, dtype=np.int32)[out.axis] * (clock * out.rate - out.delay)
    return Real(events, np.int32(0), jax.lax.convert_element_type(count, np.int32))
