"""Values, what is known of them, and which elements of its operands each element needs."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pulsejax._errors import Line
from pulsejax._index.coords import Shape, T, coordinates, time_axes
from pulsejax._index.expr import Size, leaves, of_atom, substitute, var
from pulsejax._trace.graph import Eqn


class Need(NamedTuple):
    """Where `when` holds, the element depends on `value[where]`, for every value of the other variables."""

    value: Value
    where: Shape
    when: Size = 1


class Case(NamedTuple):
    """Where `when` holds, a float is `number`. A zero may have either sign."""

    when: Size
    number: float
    exact: bool = True  # if not, it is a mask's fill plus scores, or the weight of that; `_plan/fills.py` checks those
    excluded: bool = False  # so low that a softmax gives it no weight


class Ramp(NamedTuple):
    """A float that is `form / scale`, give or take `error`: one bound for each rung of the scope's lengths."""

    form: Size
    scale: int
    error: np.ndarray


class Facts(NamedTuple):
    """What is known of a value's elements, in its coordinates."""

    integer: Size | None = None  # what an integer or boolean equals; at worst a cell of the value itself
    unwrapped: Size | None = None  # what it would equal if its arithmetic did not wrap around
    ramp: Ramp | None = None
    cases: tuple[Case, ...] = ()

    @property
    def is_empty(self) -> bool:
        return self.integer is None and self.ramp is None and not self.cases


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One of the operations in `ops.py`."""

    needs: tuple[Need, ...]

    @property
    def moves(self) -> bool:
        """Whether each element is a copy of the one element that it needs."""
        return False

    @property
    def eager(self) -> bool:
        """Whether it is worth computing once per frame and keeping, rather than again for each reader."""
        return True


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array whose time axes have sizes in T.

    With no time axis it is a constant, an edge or a summary; with one, a stream; with two, a band. If it is `timed`
    but holds no `data` it is a position value. A bundle, with dtype None, is the tuple of an operation's results.
    """

    op: Op
    shape: Shape
    dtype: Any
    number: int
    eqn: Eqn | None
    timed: bool
    data: bool
    late: bool = False  # it uses a summary
    facts: Facts = Facts()  # noqa: RUF009

    def __post_init__(self) -> None:
        self.axes = time_axes(self.shape)
        self.coords = coordinates(self.shape)

    def __repr__(self) -> str:
        return f"<{self.number} {self.name} {type(self.op).__name__}{list(self.shape)}>"

    @property
    def name(self) -> str:
        """For messages and reports only."""
        return self.eqn.name if self.eqn else "input"

    @property
    def line(self) -> Line | None:
        return self.eqn.line if self.eqn else None

    @property
    def operands(self) -> list[Value]:
        return [need.value for need in self.op.needs]

    def sized(self, *frames: int) -> tuple[int, ...]:
        """The shape with these sizes on the time axes."""
        sizes = iter(frames)
        return tuple(n if isinstance(n, int) else next(sizes) for n in self.shape)

    def needs_at(self, index: Shape, *taken: Size) -> Iterator[Need]:
        """The needs of one element. Their free variables get names that `index` and `taken` do not use."""
        used = {atom.name for e in (*index, *taken) for atom in leaves(e)}
        own = {atom for x in (*self.coords, T) for atom in leaves(x)}
        for need in self.op.needs:
            names = (name for k in itertools.count() if (name := f"f{k}") not in used)
            free = {a for e in (*need.where, need.when) for a in leaves(e) if a.kind == "var"} - own
            values: dict[Size, Size] = dict(zip(self.coords, index, strict=True))
            values |= {of_atom(a): var(next(names), a.lo, a.hi) for a in sorted(free, key=lambda a: a.rank)}
            yield Need(need.value, tuple(substitute(e, values) for e in need.where), substitute(need.when, values))


def ancestors(roots: Sequence[Value], through: Callable[[Value], bool] = lambda _: True) -> list[Value]:
    """`roots` and what they are computed from, operands first."""
    seen, pending = set(roots), list(roots)
    while pending:
        value = pending.pop()
        for need in value.op.needs if through(value) else ():
            if need.value not in seen:
                seen.add(need.value)
                pending.append(need.value)
    return sorted(seen, key=lambda value: value.number)


def frame_size(shape: Shape) -> int:
    """The elements that share one time position."""
    return math.prod(n for n in shape if isinstance(n, int))


def aligned(x: Value, shape: Shape) -> Need:
    """The need of a pointwise result of `shape` for an operand that broadcasts to it."""
    return Need(x, tuple(0 if n == 1 else i for n, i in zip(x.shape, coordinates(shape), strict=False)))


def all_of(x: Value) -> Need:
    return Need(x, coordinates(x.shape, "r"))
