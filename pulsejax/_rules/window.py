"""Convolution and pooling: padding, which is data movement, and then a window that never leaves the data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pulsejax._errors import Reason
from pulsejax._index.coords import Shape, coordinates, time_axes
from pulsejax._index.expr import Size
from pulsejax._plan import meaning
from pulsejax._plan.builder import Builder, rule
from pulsejax._plan.ops import Map
from pulsejax._plan.reduce import MONOIDS
from pulsejax._plan.sliding import Convolution, Reach, Sliding
from pulsejax._plan.values import Need, Value
from pulsejax._rules.axes import reshape, transpose
from pulsejax._rules.movement import pad_axis, replaced, scalar
from pulsejax._trace.graph import Eqn, param_varies
from pulsejax._trace.run import rebind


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


@rule("conv_general_dilated", "Streams: strided, dilated, grouped or transposed, with any padding.")
def _conv(b: Builder, eqn: Eqn, x: Value, kernel: Value) -> Value:
    _check_window(b, eqn, kernel.shape)
    p, (out,) = eqn.params, eqn.outputs
    spec = Convolution(**{key: p[key] for key in Convolution._fields})
    dims = spec.dimension_numbers
    if dims.lhs_spec[0] in x.axes and spec.batch_group_count > 1:
        raise b.refusal("batch groups along time.", Reason.FUTURE, "Put time on a spatial axis.")
    timed = [k for k, axis in enumerate(dims.lhs_spec[2:]) if axis in x.axes or param_varies(spec.padding[k])]
    if len(timed) == 1 and spec.lhs_dilation[timed[0]] > 1 and dims.lhs_spec[2 + timed[0]] in x.axes:
        return _transposed(b, spec, timed[0], x, kernel, out.shape, out.dtype)
    for k in timed:
        x = _padded(b, x, scalar(b, 0, x.dtype), dims.lhs_spec[2 + k], spec.padding[k], spec.lhs_dilation[k])
        spec = spec._replace(padding=replaced(spec.padding, k, (0, 0)), lhs_dilation=replaced(spec.lhs_dilation, k, 1))
    return _valid(b, spec, x, kernel, out.shape, out.dtype)


def _valid(b: Builder, spec: Convolution, x: Value, kernel: Value, shape: Shape, dtype: Any) -> Value:
    lhs, rhs, out = spec.dimension_numbers
    reach = {lhs[0]: Reach(out[0])} if spec.batch_group_count == 1 else {}
    for k, axis in enumerate(lhs[2:]):
        if axis in x.axes:
            reach[axis] = Reach(
                out[2 + k], kernel.tile_shape(())[rhs[2 + k]], spec.window_strides[k], spec.rhs_dilation[k]
            )
    return b.add(Sliding(spec.apply, [x], [kernel], shape, reach, spec), shape, dtype)


def _transposed(b: Builder, spec: Convolution, k: int, x: Value, kernel: Value, shape: Shape, dtype: Any) -> Value:
    """Polyphase: each input frame gives `phases` output frames, as that many times the channels of a plain conv."""
    lhs, rhs, out = spec.dimension_numbers
    phases, groups, sizes = (
        spec.lhs_dilation[k],
        spec.feature_group_count * spec.batch_group_count,
        kernel.tile_shape(()),
    )
    taps, dilation, channels = sizes[rhs[2 + k]], spec.rhs_dilation[k], sizes[rhs[0]]
    depth = (taps - 1) * dilation // phases + 1
    back = np.arange(phases)[:, None] + phases * np.arange(depth)[::-1]
    tap = np.where((back % dilation == 0) & (back // dilation < taps), taps - 1 - back // dilation, taps)

    def split_phases(_: Any, w: Any) -> Any:
        w = jnp.take(jnp.moveaxis(w, (rhs[0], rhs[2 + k]), (0, 1)), tap, axis=1, mode="fill", fill_value=0)
        w = jnp.swapaxes(w.reshape(groups, channels // groups, *w.shape[1:]), 1, 2)
        return jnp.moveaxis(w.reshape(channels * phases, *w.shape[3:]), (0, 1), (rhs[0], rhs[2 + k]))

    phased = replaced(replaced(sizes, rhs[0], channels * phases), rhs[2 + k], depth)
    kernel = b.add(Map(split_phases, [Need(kernel, coordinates(sizes, "r"))]), phased, kernel.dtype)
    length, time = x.shape[lhs[2 + k]] + depth - 1, out[2 + k]
    x = _padded(b, x, scalar(b, 0, x.dtype), lhs[2 + k], (depth - 1, depth - 1))
    neutral = {"padding": (0, 0), "lhs_dilation": 1, "rhs_dilation": 1, "window_strides": 1}
    changes: dict[str, Any] = {key: replaced(getattr(spec, key), k, value) for key, value in neutral.items()}
    y = _valid(
        b,
        spec._replace(**changes),
        x,
        kernel,
        replaced(replaced(shape, time, length), out[1], channels * phases),
        dtype,
    )

    feature = out[1]
    y = reshape(b, y, (*y.shape[:feature], groups, phases, channels // groups, *y.shape[feature + 1 :]))
    order = [axis for axis in range(len(y.shape)) if axis != feature + 1]
    order.insert(order.index(time + 2 * (time > feature)) + 1, feature + 1)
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
    fills = rest or [scalar(b, MONOIDS[eqn.name.replace("_window", "")].identity(xs[0].dtype), xs[0].dtype)]
    for axis in timed:
        if rest and (padding[axis], dilation[axis]) != ((0, 0), 1):
            _check_neutral(b, eqn, fills[0])
        xs = [_padded(b, x, fill, axis, padding[axis], dilation[axis]) for x, fill in zip(xs, fills, strict=False)]
        padding, dilation = replaced(padding, axis, (0, 0)), replaced(dilation, axis, 1)
    reach = {
        axis: Reach(axis, p["window_dimensions"][axis], p["window_strides"][axis], p["window_dilation"][axis])
        for axis in range(len(padding))
        if padding[axis] == (0, 0) and dilation[axis] == 1
    }
    return slide(b, eqn, functools.partial(rebind, eqn, padding=padding, base_dilation=dilation), xs, rest, reach)


def _check_neutral(b: Builder, eqn: Eqn, start: Value) -> None:
    """Backends differ on whether padding counts the initial value again."""
    neutral = {"add": 0, "mul": 1}.get(eqn.params["jaxpr"].eqns[-1].name)
    if neutral is not None and meaning.uniform(start) != neutral:
        raise b.refusal(
            "reduce_window pads with an initial value that is not neutral.", Reason.NO_RULE, f"Start from {neutral}."
        )


def slide(
    b: Builder, eqn: Eqn, apply: Callable[..., Any], xs: Sequence[Value], rest: Sequence[Value], reach: dict[int, Reach]
) -> list[Value]:
    """The results of `apply(tiles)`, a list, on windows of `xs` and the whole of `rest`."""
    (first, *others), shape = eqn.outputs, eqn.outputs[0].shape
    if not others:
        return [b.add(Sliding(lambda *tiles: apply(tiles)[0], xs, rest, shape, reach, eqn), shape, first.dtype)]
    axes = time_axes(shape)
    reach = {axis: r._replace(axis=axes.index(r.axis)) for axis, r in reach.items() if r.axis in axes}
    shape = tuple(shape[axis] for axis in axes)
    return b.results(
        b.add(Sliding(lambda *tiles: tuple(apply(tiles)), xs, rest, shape, reach), shape, None), eqn.outputs
    )
