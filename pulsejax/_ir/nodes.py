"""The closed set of computations on tiles. A node is data: `_define` says what each computes.

A node does not hold its result's shape, so one node serves every width of a step.
"""

import dataclasses
import enum
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax

from pulsejax._errors import Line
from pulsejax._ir.monoids import Monoid
from pulsejax._trace.graph import Eqn, Graph

Axes: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Node:
    pass


@dataclasses.dataclass(frozen=True)
class Primitive(Node):
    """JAX's primitive `name` with `options`. With an `eqn`, that equation's other parameters pass through."""

    name: str
    options: tuple[tuple[str, Any], ...] = ()
    eqn: Eqn | None = None


@dataclasses.dataclass(frozen=True)
class Masking(Primitive):
    """A product whose operand number `mask` was booleans of the same shape. XLA selects, so a masked NaN gives 0."""

    mask: int = 0


def made(name: str, **options: Any) -> Primitive:
    """A primitive that a rule adds. Its options are the keywords of the `lax` function."""
    return Primitive(name, tuple(options.items()))


def traced(eqn: Eqn, **changes: Any) -> Primitive:
    """The user's own equation."""
    return Primitive(eqn.name, tuple(changes.items()), eqn)


@dataclasses.dataclass(frozen=True)
class Call(Node):
    """An equation that holds a graph or a callback. Inputs after its operands are flags: it runs where all are set."""

    eqn: Eqn


@dataclasses.dataclass(frozen=True)
class Pick(Node):
    """One item of a bundle."""

    index: int


@dataclasses.dataclass(frozen=True)
class Fill(Node):
    """Zeros, or its one input, a grid, as an array."""


@dataclasses.dataclass(frozen=True)
class Select(Node):
    """Its first input, or zero if `otherwise_zero`; then pairs of a grid and what stands where that is set."""

    otherwise_zero: bool = False


@dataclasses.dataclass(frozen=True)
class Contract(Node):
    contracted: tuple[Axes, Axes]
    batch: tuple[Axes, Axes]
    precision: Any
    preferred_element_type: np.dtype | None


@dataclasses.dataclass(frozen=True)
class Convolution(Node):
    window_strides: Axes
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: Axes
    rhs_dilation: Axes
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    precision: Any
    preferred_element_type: np.dtype | None


@dataclasses.dataclass(frozen=True)
class Phases(Node):
    """The kernel of a transposed convolution as that of a plain one, with `count` times the channels."""

    channel_axis: int
    tap_axis: int
    count: int
    dilation: int
    groups: int


@dataclasses.dataclass(frozen=True)
class FrameConvolutions(Node):
    """`inner` with a kernel for each frame. They are on `axes` of the two operands, if any, and of the result."""

    inner: Convolution
    axes: tuple[int | None, int, int]


@dataclasses.dataclass(frozen=True)
class Threefry(Node):
    """Two random words for each element of a draw with time on `axis`. Inputs: the keys' words, and the positions."""

    axis: int


@dataclasses.dataclass(frozen=True)
class Fold(Node):
    monoid: Monoid
    axes: Axes


class Answer(enum.Enum):
    """What a ranking gives for each of its places."""

    SCORES = enum.auto()
    KEYS = enum.auto()
    DOUBT = enum.auto()  # whether a masked key outside the tile may belong there instead


@dataclasses.dataclass(frozen=True)
class Rank(Node):
    """The primitive `name`, for the `count` best along `axis`. Operands: scores that `fill` masks, and their keys."""

    name: str
    axis: int
    count: int
    fill: float
    answer: Answer


@dataclasses.dataclass(frozen=True)
class OverKeys(Node):
    """`inner` on each span of keys, combined. Each operand is followed by a grid of the keys to keep."""

    monoid: Monoid
    inner: Fold | Contract | Rank


@dataclasses.dataclass(frozen=True)
class Gather(Node):
    """Elements of pieces of a tile, joined. The first input is a grid: their flat index over the `moved` axes."""

    pieces: tuple[tuple[int, int], ...]  # how many there are along each of these axes
    carried: tuple[tuple[int, int], ...]  # axes that only ride along, and where each goes
    moved: Axes
    targets: Axes  # the result's axes along which the index varies


class Combine(enum.Enum):
    """What an update does to its target. Each has the name of the method of `x.at[...]` as its value."""

    SET = "set"
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    MIN = "min"
    MAX = "max"


@dataclasses.dataclass(frozen=True)
class Update(Node):
    """A target, then pairs of updates and a grid of their flat places in it. A place past its end is none."""

    combine: Combine


@dataclasses.dataclass(frozen=True)
class Derivative(Node):
    """Its first input, with a derivative only where the second equals `branch`. With no branch, that is refused."""

    branch: int | None = None
    line: Line | None = None


@dataclasses.dataclass(frozen=True)
class Scan:
    """The user's loop. Operands: constants, the first carry, frames, and a flag if it is in a branch."""

    body: Graph
    consts: int
    carries: int
    starts_at_zero: bool
    stays_whole: bool = False  # as one loop over the body as it is, for a back end that has an operator for it
    gates_gradients: bool = False  # so that its body, on a frame that does not exist, adds to none


@dataclasses.dataclass(frozen=True)
class Running:
    """A cumulative sum, or the like, at every frame."""

    monoid: Monoid
    axis: int


@dataclasses.dataclass(frozen=True)
class Total:
    """`inner` over all of time, which is on `axes` of its operands."""

    monoid: Monoid
    inner: Fold | Contract
    axes: Axes


@dataclasses.dataclass(frozen=True)
class Best:
    """The first extreme and its position. Operands: the frames and their positions."""

    monoid: Monoid
    axis: int


@dataclasses.dataclass(frozen=True)
class Bins:
    """Updates into a fixed array. Operands: the array, the updates, where they count, and an index for each axis."""

    combine: Combine
    axis: int


@dataclasses.dataclass(frozen=True)
class Moments:
    """Sums of `weight * exp(log) * product(x)`, for every subset of the x. Operands: weight, log and each x."""

    axis: int
    masked: bool  # whether a weight of zero means that the frame is left out


class Role(enum.Enum):
    """What an operand of a `Decaying` is. Operands of one role are multiplied, or if they are logarithms added."""

    GAIN = enum.auto()
    RATE = enum.auto()
    KEY = enum.auto()
    KEY_LOG = enum.auto()
    QUERY = enum.auto()
    QUERY_LOG = enum.auto()


@dataclasses.dataclass(frozen=True)
class Decaying:
    """`state = gain * exp(rate) * state + key * exp(key_log)`, times `query * exp(query_log)`, over the `summed` axes.

    A maximum has only the logarithms. Time comes first. A second result marks the frames that are out of range.
    """

    monoid: Monoid
    roles: tuple[Role, ...]
    summed: Axes


Accumulator: TypeAlias = Scan | Running | Total | Best | Bins | Moments | Decaying


@dataclasses.dataclass(frozen=True)
class Advance(Node):
    """The carry, a grid of real frames, a grid that is set before the first, operands. Gives results, then a carry."""

    accumulator: Accumulator
    carry: tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True)
class Finish(Node):
    """Result number `index` of a carry, given other inputs that have no time axis."""

    accumulator: Accumulator
    index: int = 0


@dataclasses.dataclass(frozen=True)
class Buffer(Node):
    """A read or write of a stream's past, whose time is on `axis`."""

    axis: int


@dataclasses.dataclass(frozen=True)
class Recall(Buffer):
    """Frames from a start (a grid), counted from the first of this step's. Inputs: the start, those, the history."""

    back: int  # the most frames of history that it reads


@dataclasses.dataclass(frozen=True)
class Shift(Buffer):
    """The history after this step. Inputs: this step's frames, and the history."""


@dataclasses.dataclass(frozen=True)
class ReadHead(Buffer):
    """Frames from a start (a grid), counted from the stream's first. Inputs: the start and the head."""

    stop: int  # the frames of the head that it may read


@dataclasses.dataclass(frozen=True)
class Capture(Buffer):
    """The head after this step. Inputs: the position (a grid) of this step's frames, those, and the head."""

    stop: float  # no frame lies past this, or before 0; inf if that is not known
