"""Rules for users' own primitives."""

from collections.abc import Callable
from typing import NamedTuple

from jax.extend.core import Primitive

from pulsejax._errors import Reason
from pulsejax._index.coords import time_axes
from pulsejax._ir.nodes import traced
from pulsejax._ir.ops import Taps
from pulsejax._ir.values import Value
from pulsejax._plan.builder import Builder, Rule, Table
from pulsejax._rules.window import slide
from pulsejax._trace.graph import Eqn, param_varies

rule = Table()


class Window(NamedTuple):
    """Output frame t is computed from the `size` input frames from `t * stride` on, and from no others.

    Given n frames, the primitive returns `(n - size) // stride + 1`. The default describes per-frame work.
    """

    size: int = 1
    stride: int = 1


def register_rule(primitive: Primitive, describe: Callable[..., Window | None]) -> None:
    """Let a primitive of your own stream.

    `describe(time_axes, **params)` gets each operand's time axis (None if it has none) and the primitive's parameters.
    It returns the `Window` that an output frame reads, or None to refuse. pulsejax trusts the answer, so check it with
    `pulsejax.testing.assert_streams`.
    """

    def translate(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
        streams = [x for x in operands if x.axes]
        axes = tuple(x.axes[0] if x.axes else None for x in operands)
        simple = {x.axes for x in streams} | {time_axes(v.shape) for v in eqn.outputs}
        window = None
        if all(len(found) == 1 for found in simple) and not param_varies(tuple(eqn.params.values())):
            window = describe(axes, **eqn.original.params)
        if window is None:
            raise b.refusal(
                f"the rule for {eqn.name} does not cover this use of it.",
                Reason.NO_RULE,
                "Every result needs one time axis, and no parameter may depend on the length.",
            )
        (out_axis,) = time_axes(eqn.outputs[0].shape)
        return slide(b, eqn, traced(eqn), operands, {x.axes[0]: Taps(out_axis, *window) for x in streams})

    rule[primitive] = Rule(translate, "Streams by a rule given to register_rule.")
