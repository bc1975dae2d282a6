"""The definition of every node."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define import buffers, gathers, noise, ranking, recurrences, reductions
from pulsejax._define.arrays import Array, spread, where
from pulsejax._define.watching import refusing_gradient
from pulsejax._index.coords import time_axes
from pulsejax._index.expr import Expr
from pulsejax._ir import nodes
from pulsejax._trace.run import Runner, rebind


def compute(
    node: nodes.Node, shape: tuple[int, ...], dtype: Any, inputs: Sequence[Any], runner: type[Runner] = Runner
) -> Any:
    """The tile of `shape` and `dtype`, or for a bundle the tuple of its results."""
    match node:
        case nodes.Masking(mask=mask):
            return jnp.where(inputs[mask] != 0, inputs[1 - mask], np.zeros((), dtype))
        case nodes.Primitive(eqn=None):
            return _made(node, shape, dtype, inputs)
        case nodes.Primitive(eqn=eqn) if eqn is not None:
            results = rebind(eqn, inputs, **{key: _sized(option, inputs[0]) for key, option in node.options})
            return tuple(results) if dtype is None else results[0]
        case nodes.Call():
            results = _call(node, shape, inputs, runner)
            return tuple(results) if dtype is None else results[0]
        case nodes.Pick(index):
            return inputs[0][index]
        case nodes.Fill():
            return jnp.broadcast_to(inputs[0].astype(dtype), shape) if inputs else lax.full(shape, 0, dtype)
        case nodes.Select(otherwise_zero):
            result: Any = 0 if otherwise_zero else inputs[0]
            pairs = inputs if otherwise_zero else inputs[1:]
            for flags, operand in zip(pairs[::2], pairs[1::2], strict=True):
                result = where(flags, operand, result)
            return spread(result, shape)
        case nodes.Contract() | nodes.Fold():
            return reductions.reduced(node, inputs)
        case nodes.OverKeys(inner=nodes.Rank() as inner):
            return ranking.rank(inner, dtype, inputs)
        case nodes.OverKeys():
            return reductions.over_keys(node, inputs)
        case nodes.Convolution():
            return lax.conv_general_dilated(*inputs, **vars(node))
        case nodes.FrameConvolutions(inner, axes):
            return jax.vmap(functools.partial(lax.conv_general_dilated, **vars(inner)), axes[:2], axes[2])(*inputs)
        case nodes.Threefry():
            return noise.threefry(node, shape, *inputs)
        case nodes.Phases():
            return _phases(node, shape, inputs[0])
        case nodes.Gather():
            return gathers.gather(node, shape, inputs[0], inputs[1:])
        case nodes.Update():
            return gathers.update(node, inputs[0], inputs[1:])
        case nodes.Derivative(branch=None):
            return refusing_gradient(node.line, *inputs)
        case nodes.Derivative(branch):
            return jnp.where(inputs[1] == branch, inputs[0], lax.stop_gradient(inputs[0]))
        case nodes.Advance():
            return recurrences.advance(node, shape[0], *inputs)
        case nodes.Finish():
            return recurrences.finish(node, dtype, *inputs)
        case nodes.Buffer():
            return buffers.access(node, shape, inputs)
    raise TypeError(f"{node} has no definition")


def _sized(option: Any, x: Array) -> Any:
    """A size in T stands for that of the first operand's tile."""
    if not isinstance(option, tuple):
        return option
    return tuple(x.shape[axis] if isinstance(n, Expr) else n for axis, n in enumerate(option))


# What does not follow `lax.<name>(*inputs, **options)`. Each takes the shape and the dtype first.
_SPELLINGS: dict[str, Callable[..., Array]] = {
    "and": lambda shape, dtype, a, b: lax.bitwise_and(a, b),
    "broadcast_in_dim": lambda shape, dtype, x, dimensions: lax.broadcast_in_dim(x, shape, dimensions),
    "concatenate": lambda shape, dtype, *xs, dimension: lax.concatenate(xs, dimension),
    "convert_element_type": lambda shape, dtype, x: lax.convert_element_type(x, dtype),
    "iota": lambda shape, dtype, dimension: lax.broadcasted_iota(dtype, shape, dimension),
    "not": lambda shape, dtype, x: lax.bitwise_not(x),
    "or": lambda shape, dtype, a, b: lax.bitwise_or(a, b),
    "random_unwrap": lambda shape, dtype, keys: jax.random.key_data(keys),
    "random_wrap": lambda shape, dtype, words: jax.random.wrap_key_data(words, impl="threefry2x32"),
    "reshape": lambda shape, dtype, x: lax.reshape(x, shape),
    "select_n": lambda shape, dtype, *xs: lax.select_n(*(spread(x, shape) for x in xs)),
    "slice": lambda shape, dtype, x, axis, start, stop, stride: lax.slice_in_dim(x, start, stop, stride, axis),
    "take": lambda shape, dtype, x, index: jnp.ravel(x)[index],
    "tile": lambda shape, dtype, x, reps: jnp.tile(x, reps),
    "xor": lambda shape, dtype, a, b: lax.bitwise_xor(a, b),
}


def _made(node: nodes.Primitive, shape: tuple[int, ...], dtype: Any, inputs: Sequence[Array]) -> Array:
    if node.name in _SPELLINGS:
        return _SPELLINGS[node.name](shape, dtype, *inputs, **dict(node.options))
    return getattr(lax, node.name)(*inputs, **dict(node.options))


def _call(node: nodes.Call, shape: tuple[int, ...], inputs: Sequence[Array], runner: type[Runner]) -> list[Any]:
    eqn = node.eqn
    operands, flags = inputs[: len(eqn.inputs)], [x != 0 for x in inputs[len(eqn.inputs) :]]
    frames = shape if len(eqn.outputs) > 1 else tuple(shape[axis] for axis in time_axes(eqn.outputs[0].shape))
    real = functools.reduce(jnp.logical_and, flags) if flags else None
    return runner(frames, real).eqn(eqn, operands)


def _phases(node: nodes.Phases, shape: tuple[int, ...], kernel: Array) -> Array:
    axes = node.channel_axis, node.tap_axis
    channels, taps = (kernel.shape[axis] for axis in axes)
    back = np.arange(node.count)[:, None] + node.count * np.arange(shape[node.tap_axis])[::-1]
    tap = np.where((back % node.dilation == 0) & (back // node.dilation < taps), taps - 1 - back // node.dilation, taps)
    w = jnp.take(jnp.moveaxis(kernel, axes, (0, 1)), tap, axis=1, mode="fill", fill_value=0)
    w = jnp.swapaxes(w.reshape(node.groups, channels // node.groups, *w.shape[1:]), 1, 2)
    return jnp.moveaxis(w.reshape(channels * node.count, *w.shape[3:]), (0, 1), axes)
