"""Values, and the two questions that every operation answers.

`needs` says which operand elements an element depends on. Delays, mask analysis and index composition read it.
`tile` says how to compute a rectangle of elements. Buffer sizes and the step itself read it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pulsejax._errors import Line
from pulsejax._index.coords import Shape, T, coordinates, time_axes
from pulsejax._index.expr import Size, leaves, of_atom, substitute, var
from pulsejax._trace.graph import Eqn

if TYPE_CHECKING:
    from pulsejax._plan.frame import Frame


class Need(NamedTuple):
    """Where `when` holds, the element depends on `value[where]`, for every value of the other variables."""

    value: Value
    where: Shape
    when: Size = 1


class Span(NamedTuple):
    start: Size
    size: int


Spans = tuple[Span, ...]  # one for each time axis


class Read(NamedTuple):
    """A tile of a value. Elements that do not exist are arbitrary, or zero if `zeroed`."""

    value: Value
    spans: Spans = ()
    zeroed: bool = False


class Grid(NamedTuple):
    """An expression at every point of a tile. `data` gives the tiles that its data variables stand for."""

    formula: Size
    shape: tuple[int, ...] = ()
    data: tuple[tuple[Size, Read], ...] = ()


class Kept(NamedTuple):
    """A piece of the stream's state: a value's `history`, its `head`, or its operation's `carry`."""

    value: Value
    kind: str


class Written(NamedTuple):
    """A piece of state as this step leaves it."""

    kept: Kept


Key = Read | Grid | Kept | Written


class Tile(NamedTuple):
    inputs: Sequence[Key]
    compute: Callable[..., Any]


class Case(NamedTuple):
    """Where `when` holds, a float value is known to be `number`."""

    when: Size
    number: Any
    exact: bool = True  # if not, it is only so under the assumptions about masks
    excluded: bool = False  # so low that a softmax gives it no weight


class Meaning(NamedTuple):
    """What is known of a value's elements, in its coordinates: `form / scale`, and constants in some regions."""

    form: Size | None = None
    cases: tuple[Case, ...] = ()
    scale: Size = 1
    rounded: Size | None = None  # floats follow the form only up to the rounding of a number this large


class Op:
    needs: Sequence[Need] = ()
    moves = False  # each element is a copy of the one element that it needs
    eager = True  # worth computing once per frame and keeping, rather than again for each reader
    remembers = False  # each frame may depend on all earlier ones
    final = False  # known only once the stream has ended
    label: str | None = None  # its name in reports, if not that of its equation
    carry: Sequence[Any] = ()  # shapes and dtypes of its own state; the new state is the last item of its tile

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        raise NotImplementedError

    def zeroed_tile(self, value: Value, frame: Frame, spans: Spans) -> Tile | None:
        """The tile with zeros where it does not exist, if that comes for free."""
        return None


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
    meaning: Meaning = Meaning()  # noqa: RUF009

    def __post_init__(self) -> None:
        self.axes = time_axes(self.shape)
        self.coords = coordinates(self.shape)
        self.late: bool = self.op.final or any(need.value.late for need in self.op.needs)  # it uses a summary

    def __repr__(self) -> str:
        return f"<{self.number} {self.name} {type(self.op).__name__}{list(self.shape)}>"

    @property
    def name(self) -> str:
        return self.op.label or (self.eqn.name if self.eqn else "input")

    @property
    def line(self) -> Line | None:
        return self.eqn.line if self.eqn else None

    def tile_shape(self, spans: Spans) -> tuple[int, ...]:
        sizes = iter(spans)
        return tuple(n if isinstance(n, int) else next(sizes).size for n in self.shape)

    def needs_at(self, index: Shape, *taken: Size) -> Iterator[Need]:
        """The needs of one element. Their free variables get names that `index` and `taken` do not use."""
        used = {atom.name for e in (*index, *taken) for atom in leaves(e)}
        own = {atom for x in (*self.coords, T) for atom in leaves(x)}
        for need in self.op.needs:
            names = (name for k in range(1000) if (name := f"f{k}") not in used)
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
