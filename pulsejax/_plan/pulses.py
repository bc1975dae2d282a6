"""What a step must be able to return: outputs with one growing axis, and a whole number of frames of every stream."""

import math
from collections.abc import Sequence

from pulsejax._errors import PulsifyError, Reason
from pulsejax._ir.steps import frames_per_pulse
from pulsejax._ir.values import Value, ancestors
from pulsejax._plan.delays import may_be_kept
from pulsejax._trace.run import is_key


def check_outputs(outputs: Sequence[Value]) -> None:
    for x in outputs:
        if x.axes and not x.data and is_key(x.dtype):
            advice = "Return jax.random.key_data(keys)."
            raise PulsifyError("pulsejax cannot yet return a stream of keys.", Reason.NO_RULE, [x.line], advice)
        if len(x.axes) > 1:
            raise PulsifyError(
                f"an output has {len(x.axes)} axes that grow with the input.",
                Reason.MEMORY,
                [x.line],
                "Reduce over one of them, or keep a fixed band with pulsejax.diag_gather.",
            )
        if x.axes and frames_per_pulse(x.shape[x.axes[0]], 1) <= 0:
            raise PulsifyError(
                "an output's size depends on the input's length, but does not grow with it.",
                Reason.FUTURE,
                [x.line],
                "Pad it to a fixed size.",
            )


def pulse_multiple(values: Sequence[Value], outputs: Sequence[Value], pulse: int, unit: int) -> int:
    """What the pulse must be a multiple of. The first input has `unit` frames for each unit of T."""
    streams = [x for x in values if may_be_kept(x) or (x.axes and x in outputs)]
    demands = {x: frames_per_pulse(x.shape[x.axes[0]], 1).denominator for x in streams}
    multiple = math.lcm(*demands.values())
    for value, demand in demands.items():
        if pulse % demand:
            size = value.shape[value.axes[0]]
            origin = next(x for x in ancestors([value]) if x.axes and x.shape[x.axes[0]] is size)
            blamed, step = origin if origin.data else value, multiple * unit
            below = max(pulse // multiple, 1) * step
            raise PulsifyError(
                f"pulse={pulse * unit} does not give {blamed.name} a whole number of frames per step.",
                Reason.PULSE,
                [blamed.line],
                f"Use a multiple of {step}, such as pulse={below} or pulse={below + step}.",
            )
    return multiple
