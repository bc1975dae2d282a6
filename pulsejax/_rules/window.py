"""Convolution and pooling: padding, which is data movement, and then a window that never leaves the data."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._errors import Reason
from pulsejax._index.coords import Shape, T, coordinates, time_axes
from pulsejax._index.expr import Size, slope
from pulsejax._ir import ops
from pulsejax._ir.monoids import REDUCTIONS
from pulsejax._ir.nodes import Convolution, FrameConvolutions, Node, Phases, traced
from pulsejax._ir.ops import Map, Taps
from pulsejax._ir.values import Need, Value, all_of
from pulsejax._plan.builder import Builder, Table
from pulsejax._rules.axes import reshape, transpose
from pulsejax._rules.movement import concatenate, pad_axis, replaced, slice_axis
from pulsejax._trace.graph import Eqn, param_varies
from pulsejax._trace.run import run_graph

rule = Table()

_CONVOLUTION_PARAMS = [field.name for field in dataclasses.fields(Convolution)]
_SAMPLES = [0, 1, -1, 2, 3, -7, 0.3, -0.8, 11.5, 100, -120]


def _check_window(b: Builder, eqn: Eqn, sizes: Any) -> None:
    if param_varies(tuple(sizes)):
        raise b.refusal(
            f"the window of {eqn.name} is as long as the input.",
            Reason.FUTURE,
            "Use a window of fixed size. For a statistic of the whole input, reduce over time with sum or max.",
        )


def _padded(b: Builder, x: Value, fill: Value, axis: int, padding: Sequence[Size], dilation: int = 1) -> Value:
    before, after = padding
    size = (x.shape[axis] - 1) * dilation + 1 + before + after
    return pad_axis(b, x, fill, axis, before, size, dilation - 1)


@rule(
    "conv_general_dilated",
    "Streams: strided, dilated, grouped or transposed, with any padding, or with a kernel for each frame.",
    knows=" ".join(_CONVOLUTION_PARAMS),
)
def _conv(b: Builder, eqn: Eqn, x: Value, kernel: Value) -> Value:
    p, (out,) = eqn.params, eqn.outputs
    spec = Convolution(**{key: p[key] for key in _CONVOLUTION_PARAMS})
    dims = spec.dimension_numbers
    if kernel.axes == dims.rhs_spec[:1] and (y := _by_frame(b, spec, x, kernel, out.shape, out.dtype)) is not None:
        return y
    _check_window(b, eqn, kernel.shape)
    if dims.lhs_spec[0] in x.axes and spec.batch_group_count > 1:
        raise b.refusal("batch groups along time.", Reason.FUTURE, "Put time on a spatial axis.")
    timed = [k for k, axis in enumerate(dims.lhs_spec[2:]) if axis in x.axes or param_varies(spec.padding[k])]
    if len(timed) == 1 and spec.lhs_dilation[timed[0]] > 1 and dims.lhs_spec[2 + timed[0]] in x.axes:
        return _transposed(b, spec, timed[0], x, kernel, out.shape, out.dtype)
    for k in timed:
        x = _padded(b, x, b.scalar(0, x.dtype), dims.lhs_spec[2 + k], spec.padding[k], spec.lhs_dilation[k])
        spec = dataclasses.replace(
            spec, padding=replaced(spec.padding, k, (0, 0)), lhs_dilation=replaced(spec.lhs_dilation, k, 1)
        )
    return _valid(b, spec, x, kernel, out.shape, out.dtype)


def _by_frame(b: Builder, spec: Convolution, x: Value, kernel: Value, shape: Shape, dtype: Any) -> Value | None:
    """What vmap over time makes of a kernel for each frame: a group of channels for each, or channels of one group."""
    (_, channel, *_), (own, *_), (_, feature, *_) = spec.dimension_numbers
    is_grouped = spec.feature_group_count != 1
    frames = spec.feature_group_count if is_grouped else kernel.shape[own]
    count = (slope(kernel.shape[own], T) or 0) / (slope(frames, T) or 1)
    if isinstance(frames, int) or x.axes != ((channel,) if is_grouped else ()) or time_axes(shape) != (feature,):
        return None
    if spec.batch_group_count != 1 or param_varies(spec.padding) or frames * int(count) is not kernel.shape[own]:
        return None

    def split(sizes: Shape, axis: int, size: Size) -> Shape:
        return (*sizes[:axis], frames, size, *sizes[axis + 1 :])

    x = reshape(b, x, split(x.shape, channel, kernel.shape[spec.dimension_numbers.rhs_spec[1]])) if is_grouped else x
    kernel, result = reshape(b, kernel, split(kernel.shape, own, int(count))), split(shape, feature, int(count))
    t = coordinates(result)[feature]
    needs = [Need(y, tuple(t if a in y.axes else r for a, r in enumerate(all_of(y).where))) for y in (x, kernel)]
    axes = channel if is_grouped else None, own, feature
    node = FrameConvolutions(dataclasses.replace(spec, feature_group_count=1), axes)
    return reshape(b, b.add(Map(tuple(needs), node), result, dtype), shape)


def _valid(b: Builder, spec: Convolution, x: Value, kernel: Value, shape: Shape, dtype: Any) -> Value:
    return b.add(ops.sliding(spec, [x, kernel], shape, _taps(spec, x, kernel)), shape, dtype)


def _taps(spec: Convolution, x: Value, kernel: Value) -> dict[int, Taps]:
    lhs, rhs, out = spec.dimension_numbers
    taps = {lhs[0]: Taps(out[0])} if spec.batch_group_count == 1 else {}
    for k, axis in enumerate(lhs[2:]):
        if axis in x.axes:
            taps[axis] = Taps(out[2 + k], kernel.sized()[rhs[2 + k]], spec.window_strides[k], spec.rhs_dilation[k])
    return taps


def _alike_phases(phases: int, taps: int, dilation: int, depth: int) -> Iterator[tuple[int, int, range]]:
    """Runs of phases that use the same places of a window: the first phase, their number, and those places.

    A place that a phase does not use must not be read at all: a weight of zero would still pass a NaN on.
    """

    def used(phase: int) -> range:
        found = [j for j in range(depth) if phase + phases * (depth - 1 - j) in range(0, taps * dilation, dilation)]
        return range(found[0], found[-1] + 1, found[1] - found[0] if len(found) > 1 else 1) if found else range(0)

    for places, run in itertools.groupby(range(phases), used):
        first, *others = run
        yield first, 1 + len(others), places


def _by_phase(shape: Shape, axis: int, groups: int, phases: int) -> Shape:
    return (*shape[:axis], groups, phases, shape[axis] // (groups * phases), *shape[axis + 1 :])


def _transposed(b: Builder, spec: Convolution, k: int, x: Value, kernel: Value, shape: Shape, dtype: Any) -> Value:
    """Polyphase: each input frame gives `phases` output frames, as that many times the channels of a plain conv."""
    lhs, rhs, out = spec.dimension_numbers
    phases, groups, sizes = spec.lhs_dilation[k], spec.feature_group_count * spec.batch_group_count, kernel.sized()
    taps, dilation, channels = sizes[rhs[2 + k]], spec.rhs_dilation[k], sizes[rhs[0]]
    depth = (taps - 1) * dilation // phases + 1
    phased = replaced(replaced(sizes, rhs[0], channels * phases), rhs[2 + k], depth)
    kernel = b.add(Map((all_of(kernel),), Phases(rhs[0], rhs[2 + k], phases, dilation, groups)), phased, kernel.dtype)
    length, time = x.shape[lhs[2 + k]] + depth - 1, out[2 + k]
    x = _padded(b, x, b.scalar(0, x.dtype), lhs[2 + k], (depth - 1, depth - 1))
    neutral = {"padding": (0, 0), "lhs_dilation": 1, "rhs_dilation": 1, "window_strides": 1}
    changes: dict[str, Any] = {key: replaced(getattr(spec, key), k, value) for key, value in neutral.items()}
    plain, feature, parts = dataclasses.replace(spec, **changes), out[1], []
    for first, count, used in _alike_phases(phases, taps, dilation, depth):
        own = replaced(replaced(shape, time, length), feature, channels * count)
        if not used:
            y = b.zeros(own, dtype)
        elif (count, len(used)) == (phases, depth):
            y = _valid(b, plain, x, kernel, own, dtype)
        else:
            weights = slice_axis(b, kernel, rhs[2 + k], used.start, len(used), used.step)
            weights = slice_axis(
                b, reshape(b, weights, _by_phase(weights.shape, rhs[0], groups, phases)), rhs[0] + 1, first, count
            )
            weights = reshape(b, weights, replaced(replaced(phased, rhs[0], channels * count), rhs[2 + k], len(used)))
            padding = replaced(plain.padding, k, (-used.start, used[-1] + 1 - depth))
            node = dataclasses.replace(plain, padding=padding, rhs_dilation=replaced(plain.rhs_dilation, k, used.step))
            y = b.add(ops.sliding(node, [x, weights], own, _taps(plain, x, kernel)), own, dtype)
        parts.append(reshape(b, y, _by_phase(own, feature, groups, count)))

    y = concatenate(b, parts, feature + 1, phases)
    order = [axis for axis in range(len(y.shape)) if axis != feature + 1]
    order.insert(order.index(time + 2 if time > feature else time) + 1, feature + 1)
    y = reshape(b, transpose(b, y, order), (*shape[:time], length, phases, *shape[time + 1 :]))
    xs = coordinates(shape)
    position = xs[time] * spec.window_strides[k] - spec.padding[k][0] + (taps - 1) * dilation
    return b.view(y, shape, [*xs[:time], position // phases, position % phases, *xs[time + 1 :]], zeroed=True)


@rule("reduce_window reduce_window_max reduce_window_min reduce_window_sum", "Streams, with any stride and padding.")
def _pool(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    p, outs = eqn.params, eqn.outputs
    _check_window(b, eqn, p["window_dimensions"])
    xs, rest = list(operands[: len(outs)]), operands[len(outs) :]
    padding, dilation = p["padding"], p["base_dilation"]
    timed = [axis for axis in range(len(padding)) if axis in xs[0].axes or param_varies(padding[axis])]
    fills = rest or [b.scalar(REDUCTIONS[eqn.name.replace("_window", "")].identity(xs[0].dtype), xs[0].dtype)]
    if rest and any((padding[axis], dilation[axis]) != ((0, 0), 1) for axis in timed):
        _check_neutral(b, eqn, fills)
    for axis in timed:
        xs = [_padded(b, x, fill, axis, padding[axis], dilation[axis]) for x, fill in zip(xs, fills, strict=False)]
        padding, dilation = replaced(padding, axis, (0, 0)), replaced(dilation, axis, 1)
    taps = {
        axis: Taps(axis, p["window_dimensions"][axis], p["window_strides"][axis], p["window_dilation"][axis])
        for axis in range(len(padding))
        if padding[axis] == (0, 0) and dilation[axis] == 1
    }
    return slide(b, eqn, traced(eqn, padding=padding, base_dilation=dilation), [*xs, *rest], taps)


def _check_neutral(b: Builder, eqn: Eqn, starts: Sequence[Value]) -> None:
    """Backends differ on whether padding counts the initial value again, so doing that must change nothing."""
    known = [array for x in starts if (array := b.concrete(x)) is not None]
    if len(known) == len(starts):
        combine = jax.vmap(lambda left, right: run_graph(eqn.params["jaxpr"], [*left, *right]))
        with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
            first = [np.full(len(_SAMPLES), x) for x in known]
            samples = [np.roll(_SAMPLES, k).astype(x.dtype) for k, x in enumerate(known)]
            once = combine(first, samples)
            again = [*combine(combine(first, first), samples), *combine(once, first)]
        if all(np.array_equal(x, y) for x, y in zip([*once, *once], again, strict=True)):
            for x in starts:
                b.pin(x)
            return
    raise b.refusal(
        "reduce_window pads with an initial value that is not neutral.",
        Reason.NO_RULE,
        "Start from a constant that changes nothing (0 for a sum, -inf for logaddexp), or pad with jnp.pad first.",
    )


def slide(b: Builder, eqn: Eqn, node: Node, operands: Sequence[Value], taps: dict[int, Taps]) -> list[Value]:
    """The results of `node` on windows of the operands that have a time axis, and the whole of the others."""
    (first, *others), shape = eqn.outputs, eqn.outputs[0].shape
    if not others:
        return [b.add(ops.sliding(node, operands, shape, taps), shape, first.dtype)]
    axes = time_axes(shape)
    taps = {axis: t._replace(axis=axes.index(t.axis)) for axis, t in taps.items() if t.axis in axes}
    shape = tuple(shape[axis] for axis in axes)
    return b.results(b.add(ops.sliding(node, operands, shape, taps), shape, None), eqn.outputs)
