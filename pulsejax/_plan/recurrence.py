"""State that is carried from frame to frame: scans, cumulative operations and the accumulators of summaries."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._errors import Reason
from pulsejax._index.coords import coordinates
from pulsejax._index.expr import Size, ge
from pulsejax._plan.builder import Builder
from pulsejax._plan.frame import Frame, frames_per_pulse
from pulsejax._plan.ops import where
from pulsejax._plan.values import Grid, Kept, Need, Op, Read, Spans, Tile, Value, Written

Carry = tuple[Any, ...]


class Recurrence(Op):
    """`advance(carry, real, *tiles)` gives a tile's results, then the new carry. `real` marks the frames that exist.

    `start(*tiles)` gives the carry before the first frame; without it that is zero.
    """

    remembers = True

    def __init__(
        self,
        operands: Sequence[Value],
        size: Size,
        carry: Sequence[Any],
        advance: Callable[..., tuple[Any, ...]],
        start: Callable[..., Carry] | None = None,
    ) -> None:
        self.advance, self.start, self.size = advance, start, size
        self.carry = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in carry]
        (t,) = coordinates((size,))
        self.needs = [
            Need(x, tuple(t if axis in x.axes else r for axis, r in enumerate(coordinates(x.shape, "r"))))
            for x in operands
        ]

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        real, fresh = Grid(frame.exists(value.shape, spans), (spans[0].size,)), Grid(ge(0, spans[0].start))

        def compute(carry: Carry, real: Any, fresh: Any, *tiles: Any) -> tuple[Any, ...]:
            if self.start is not None:
                carry = tuple(where(fresh, first, kept) for first, kept in zip(self.start(*tiles), carry, strict=True))
            flags = (np if isinstance(real, np.ndarray) else jax.numpy).broadcast_to(real != 0, (spans[0].size,))
            return self.advance(carry, flags, *tiles)

        reads = [Read(need.value, spans if need.value.axes else ()) for need in self.needs]
        return Tile([Kept(value, "carry"), real, fresh, *reads], compute)


class Final(Op):
    """`finish(carry, *others)` of a recurrence that has seen its last frame."""

    final = True

    def __init__(self, recurrence: Value, finish: Callable[..., Any], others: Sequence[Value] = ()) -> None:
        self.finish = finish
        self.needs = [Need(x, coordinates(x.shape, "r")) for x in (recurrence, *others)]

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        recurrence, *others = (need.value for need in self.needs)
        return Tile([Written(Kept(recurrence, "carry")), *map(Read, others)], self.finish)


def recur(b: Builder, op: Recurrence) -> Value:
    """The bundle of a recurrence's results."""
    if frames_per_pulse(op.size, 1) <= 0:
        raise b.refusal(
            "this runs along an axis whose size depends on the input's length but does not grow with it.",
            Reason.FUTURE,
            "Pad that axis to a fixed size.",
        )
    return b.add(op, (op.size,), None)


def along(flags: Any, axis: int, x: Any) -> Any:
    """Per-frame flags, shaped to broadcast against `x`."""
    return flags.reshape([-1 if a == axis else 1 for a in range(x.ndim)])
