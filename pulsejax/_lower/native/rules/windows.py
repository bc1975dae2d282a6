"""Products, convolutions, pooling and reductions. Each is one reduction over views of its operands."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pulsejax._lower.flat.expressions import Expr
from pulsejax._lower.flat.graphs import MONOIDS, Unsupported, part_dtype, rule, shape_of, sum_dtype
from pulsejax._lower.native.builder import Builder, neutral
from pulsejax._lower.native.translate import REAL
from pulsejax._lower.native.views import Axis, View, constant, inverse
from pulsejax._trace.graph import Eqn


def same(x: Expr) -> Expr:
    return x


def reduced(b: Builder, op: str, x: View, axes: Sequence[int]) -> View:
    order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
    return b.reduce(op, same, [x.transposed(order)], len(axes))


def _factors(b: Builder, eqn: Eqn, *factors: View) -> tuple[list[View], Callable[[Expr, Expr], Expr]]:
    """The factors, and their product in the widest dtype. Weights are widened as they are read."""
    wide = sum_dtype(eqn)
    return [x if x.is_constant else b.convert(x, wide) for x in factors], lambda x, y: x.to(wide) * y.to(wide)


def _result(b: Builder, eqn: Eqn, x: View) -> View:
    return b.convert(x, part_dtype(eqn.outputs[0].dtype))


@rule(REAL, " ".join(f"reduce_{name}" for name in MONOIDS))
def _reduce(b: Builder, eqn: Eqn, x: View) -> View:
    return reduced(b, MONOIDS[eqn.name.removeprefix("reduce_")], x, eqn.params["axes"])


@rule(REAL, "dot_general")
def _dot(b: Builder, eqn: Eqn, x: View, y: View) -> View:
    summed, batch = eqn.params["dimension_numbers"]
    shape = (*shape_of(eqn.outputs[0]), *(x.shape[axis] for axis in summed[0]))
    (factors, times), operands, start = _factors(b, eqn, x, y), [], len(batch[0])
    for side, factor in enumerate(factors):
        free = [axis for axis in range(len(factor.shape)) if axis not in (*summed[side], *batch[side])]
        places = [
            *range(len(batch[0])),
            *range(start, start + len(free)),
            *range(len(shape) - len(summed[0]), len(shape)),
        ]
        operands.append(factor.transposed([*batch[side], *free, *summed[side]]).broadcast(shape, places))
        start += len(free)
    return _result(b, eqn, b.reduce("add", times, operands, len(summed[0])))


@dataclasses.dataclass(frozen=True)
class _Slide:
    """One axis of a window: output `o` and tap `k` meet at `o * stride + k * dilation - before` of the spread input."""

    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int
    spread: int

    def padding(self, size: int) -> tuple[int, int, int]:
        reach = (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return self.before, reach - self.before - max((size - 1) * self.spread + 1, 0), self.spread - 1

    def useful_taps(self, size: int) -> range:
        """The others only ever meet padding."""
        first = max(-(((self.outputs - 1) * self.stride - self.before) // self.dilation), 0)
        last = min(((size - 1) * self.spread + self.before) // self.dilation, self.taps - 1)
        return range(first, last + 1) if first <= last else range(1)


def windows(b: Builder, eqn: Eqn, x: View, fill: View) -> View:
    """The axes of a pooling's output, and then those of its window."""
    p = eqn.params
    befores = [before for before, _ in p["padding"]]
    columns = p["window_dimensions"], p["window_strides"], p["window_dilation"], befores, p["base_dilation"]
    slides = [_Slide(*row) for row in zip(shape_of(eqn.outputs[0]), *columns, strict=True)]
    x = b.pad(x, fill, [slide.padding(n) for slide, n in zip(slides, x.shape, strict=True)])
    outputs = [(slide.outputs, axis, slide.stride) for axis, slide in enumerate(slides)]
    taps = [(slide.taps, axis, slide.dilation) for axis, slide in enumerate(slides)]
    return x.walked(outputs + taps)


@rule(REAL, "reduce_window_sum reduce_window_max reduce_window_min")
def _pool(b: Builder, eqn: Eqn, x: View) -> View:
    op = MONOIDS[eqn.name.removeprefix("reduce_window_")]
    return b.reduce(op, same, [windows(b, eqn, x, neutral(op, x.dtype))], len(x.shape))


class _Phases(NamedTuple):
    """`size` neighbouring outputs of each round with as many `taps`. They start at `first_tap`, and downwards."""

    size: int
    first_tap: int
    taps: int


def _phases(slide: _Slide) -> list[_Phases]:
    """A transposed convolution, without its zeros. Output `r` of a round starts at tap `spread - 1 - r`."""
    period, (taps, longer) = slide.spread, divmod(slide.taps, slide.spread)
    groups = _Phases(period - longer, period - 1, taps), _Phases(longer, longer - 1, taps + 1)
    return [group for group in groups if group.size]


@rule(REAL, "conv_general_dilated")
def _convolve(b: Builder, eqn: Eqn, x: View, kernel: View) -> View:
    p, ((x, kernel), times) = eqn.params, _factors(b, eqn, x, kernel)
    if p["batch_group_count"] != 1:
        raise Unsupported("a convolution with batch groups", eqn)
    x_order, kernel_order, out_order = p["dimension_numbers"]
    x, kernel = x.transposed(x_order), kernel.transposed(kernel_order)
    shape = [shape_of(eqn.outputs[0])[axis] for axis in out_order]
    columns = kernel.shape[2:], p["window_strides"], p["rhs_dilation"], [n for n, _ in p["padding"]], p["lhs_dilation"]
    slides, crops = [_Slide(*row) for row in zip(shape[2:], *columns, strict=True)], []
    periods = [slide.spread if slide.stride == slide.dilation == 1 else 1 for slide in slides]
    phases = []
    for k, (slide, period) in enumerate(zip(slides, periods, strict=True)):
        if period > 1:  # whole rounds of outputs, each of which starts at one input frame
            frame, skipped = divmod(period - 1 - slide.before, period)
            phases.append(_phases(slide))
            slides[k] = _Slide(-(-(skipped + slide.outputs) // period), -(-slide.taps // period), 1, 1, -frame, 1)
        else:
            taps, skipped = slide.useful_taps(x.shape[2 + k]), 0
            phases.append([_Phases(1, taps.start, len(taps))])
            slides[k] = dataclasses.replace(slide, taps=len(taps), before=slide.before - taps.start * slide.dilation)
        crops.append(skipped)
    paddings = [slide.padding(n) for slide, n in zip(slides, x.shape[2:], strict=True)]
    x = b.pad(x, constant(0, x.dtype), [(0, 0, 0), (0, 0, 0), *paddings])
    groups = p["feature_group_count"]
    depth, filters = kernel.shape[1], shape[1] // groups

    # Each axis of the output is two here: the batch; group and filter; round and phase.
    def halves(pairs: Sequence[tuple[Axis, Axis]]) -> list[Axis]:
        return [half for axis in inverse(out_order) for half in pairs[axis]]

    def part(chosen: Sequence[_Phases]) -> View:
        spatial = list(zip(range(2, len(shape)), slides, chosen, periods, strict=True))
        of_x = [((shape[0], 0, 1), (1, None, 0)), ((groups, 1, depth), (filters, None, 0))]
        of_x += [((slide.outputs, axis, slide.stride), (group.size, None, 0)) for axis, slide, group, _ in spatial]
        of_kernel = [((shape[0], None, 0), (1, None, 0)), ((groups, 0, filters), (filters, 0, 1))]
        of_kernel += [((slide.outputs, None, 0), (group.size, axis, -1)) for axis, slide, group, _ in spatial]
        x_taps = [(group.taps, axis, slide.dilation) for axis, slide, group, _ in spatial]
        kernel_taps = [(group.taps, axis, period) for axis, _, group, period in spatial]
        windows = x.walked([*halves(of_x), (depth, 1, 1), *x_taps])
        starts = [0, 0, *(group.first_tap for group in chosen)]
        weights = kernel.walked([*halves(of_kernel), (depth, 1, 1), *kernel_taps], starts)
        return b.reduce("add", times, [windows, weights], len(slides) + 1)

    parts = [part(chosen) for chosen in itertools.product(*phases)]
    for k in reversed(range(len(slides))):
        rows = (parts[start : start + len(phases[k])] for start in range(0, len(parts), len(phases[k])))
        parts = [b.concatenate(row, 2 * out_order[2 + k] + 1) for row in rows]
    (y,) = parts
    y = b.reshape(y, [math.prod(y.shape[k : k + 2]) for k in range(0, len(y.shape), 2)])
    for axis, skipped, size in zip(out_order[2:], crops, shape[2:], strict=True):
        y = y.sliced(axis, skipped, size)
    return _result(b, eqn, y)
