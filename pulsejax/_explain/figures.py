"""What a report holds, as plain data. Unless a field says otherwise, times are in frames of the first input."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Place:
    """A line of the user's code."""

    file: str
    number: int
    function: str
    code: str


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    pulse: int  # its own frames per step


@dataclasses.dataclass(frozen=True)
class Hop:
    """An operation that changes the delay. One that shifts frames towards the past adds a negative amount."""

    place: Place | None
    operation: str
    added: float
    total: float


@dataclasses.dataclass(frozen=True)
class Output:
    """One output. If it has no time axis, it comes at the end of the stream and has none of these figures."""

    name: str
    rate: int | None = None  # its own frames per step
    delay: int | None = None  # in its own frames, as `model.delay`
    latency: float | None = None  # the same delay, in input frames
    look_ahead: int | None = None
    receptive_field: int | None = None  # None also if it is unbounded
    path: tuple[Hop, ...] = ()  # what the latency is made of


@dataclasses.dataclass(frozen=True)
class LineCost:
    """What one line costs, over all the times that it runs."""

    place: Place | None
    delay: float  # the most that it adds along one path
    state_bytes: int
    flops: int  # per step


@dataclasses.dataclass(frozen=True)
class Note:
    """Attention, diag_gather, a cache, a recurrence, a lead, or what keeps the model off the native engine."""

    place: Place | None
    kind: str
    detail: str
    count: int


@dataclasses.dataclass(frozen=True, repr=False)
class Figures:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    lines: tuple[LineCost, ...]
    notes: tuple[Note, ...]
    pulse_multiple: int  # every multiple of this would work as the pulse
    min_length: int
    max_length: int | None
    sample_rate: float | None

    @property
    def pulse(self) -> int:
        return self.inputs[0].pulse

    @property
    def slowest(self) -> Output:
        """The output with the most latency."""
        return max(self.outputs, key=lambda out: -1 if out.latency is None else out.latency, default=Output(""))

    @property
    def flops(self) -> int:
        """Arithmetic operations per step."""
        return sum(line.flops for line in self.lines)

    @property
    def state_bytes(self) -> int:
        """One stream's buffers and carries."""
        return sum(line.state_bytes for line in self.lines)

    def milliseconds(self, frames: float) -> float | None:
        """The duration of input frames; None without a sample rate."""
        return None if self.sample_rate is None else 1000 * frames / self.sample_rate
