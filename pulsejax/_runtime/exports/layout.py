"""Where things lie in an exported library: in a stream's memory, and among the weights."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from pulsejax._lower.flat.graphs import ArrayType
from pulsejax._lower.native.stock import padded


class Region:
    """Offsets in bytes, each given out once."""

    def __init__(self) -> None:
        self.size = 0
        self._offsets: dict[Hashable, int] = {}

    def offset(self, key: Hashable, size: int) -> int:
        if key not in self._offsets:
            self._offsets[key], self.size = self.size, self.size + padded(size)
        return self._offsets[key]


class Array(NamedTuple):
    """An input, an output or a control, as the caller sees it."""

    offset: int  # of its buffer in a stream's memory
    frame: ArrayType
    pulse: int = 0  # its most frames for each pulse; 0 if it has no time axis
    delay: int = 0
    at_close: int = 1  # the most frames that close gives


class Start(NamedTuple):
    """What reset writes at `offset`: `copied` bytes from `source` among the weights, and then `zeros`."""

    offset: int
    source: int
    copied: int
    zeros: int


class Layout(NamedTuple):
    """The programs are LLVM functions of a stream's memory: `step.1`, `step.<width>`, `end` and `steer`."""

    size: int
    pulse: int  # in the plan's units
    width: int  # of the step for a backlog, in pulses
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    controls: dict[str, Array]
    starts: Sequence[Start]
    # The offsets of int32s.
    flags: int
    waiting: int  # units in the input buffers
    ranges: int  # where each output's real frames start and stop, and after the end its flags

    @property
    def most_frames(self) -> int:
        """For one push, so that every count fits an int."""
        pulses = np.iinfo(np.int32).max // max(x.pulse for x in (*self.inputs, *self.outputs))
        return (pulses - 1) * self.inputs[0].pulse
