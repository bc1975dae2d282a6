"""A window that slides along time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax

from pulsejax._index.coords import Shape, coordinates, time_axes
from pulsejax._index.expr import var
from pulsejax._plan.frame import Frame
from pulsejax._plan.values import Need, Op, Read, Span, Spans, Tile, Value


class Reach(NamedTuple):
    """Position t of the result's `axis` reads the positions `t * stride + k * dilation`, for k below `taps`."""

    axis: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1

    def span(self, result: Span) -> Span:
        return Span(result.start * self.stride, (result.size - 1) * self.stride + (self.taps - 1) * self.dilation + 1)


class Convolution(NamedTuple):
    window_strides: tuple[int, ...]
    padding: tuple[Any, ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    precision: Any
    preferred_element_type: Any

    def apply(self, x: Any, kernel: Any) -> Any:
        return lax.conv_general_dilated(x, kernel, **self._asdict())


class Sliding(Op):
    """`apply(*windows, *others)`. `reach` describes, by axis, every time axis of the sources and any that are plain."""

    def __init__(
        self,
        apply: Callable[..., Any],
        sources: Sequence[Value],
        others: Sequence[Value],
        shape: Shape,
        reach: Mapping[int, Reach],
        params: Any = None,
    ) -> None:
        self.apply, self.reach, self.params = apply, reach, params
        xs = coordinates(shape)
        places = {a: xs[r.axis] * r.stride + var(f"w{a}", 0, r.taps - 1) * r.dilation for a, r in reach.items()}
        self.needs = []
        for x in sources:
            known = {a: e for a, e in places.items() if (a in x.axes) == (reach[a].axis in time_axes(shape))}
            self.needs.append(Need(x, tuple(known.get(a, r) for a, r in enumerate(coordinates(x.shape, "r")))))
        self.needs += [Need(x, coordinates(x.shape, "r")) for x in others]

    def reads(self, value: Value, spans: Spans) -> list[Read]:
        placed = dict(zip(value.axes, spans, strict=True))
        operands = (need.value for need in self.needs)
        return [Read(x, tuple(self.reach[a].span(placed[self.reach[a].axis]) for a in x.axes)) for x in operands]

    def tile(self, value: Value, frame: Frame, spans: Spans) -> Tile:
        return Tile(self.reads(value, spans), self.apply)
