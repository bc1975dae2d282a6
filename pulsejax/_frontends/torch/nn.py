"""ATen's layers: products, convolution, pooling, norms, attention and recurrences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pulsejax._frontends.layers import dense, norms, recurrent, windows
from pulsejax._frontends.layers.windows import Window
from pulsejax._frontends.torch.rule import Out, Rule, table


def _each(rank: int, sizes: Any) -> list[int]:
    """One number stands for every axis."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * rank if len(sizes) == 1 else sizes


def _window(rank: int, sizes: Any, strides: Any, pads: Any, dilations: Any = 1) -> Window:
    both_ends = [(n, n) for n in _each(rank, pads)]
    return Window(_each(rank, sizes), _each(rank, strides or sizes), _each(rank, dilations), both_ends)


def _convolution(
    out: Out,
    x: Array,
    kernel: Array,
    bias: Array | None,
    strides: Any,
    pads: Any,
    dilations: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Array:
    window = _window(x.ndim - 2, kernel.shape[2:], strides, pads, dilations)
    if not transposed:
        return windows.conv(x, kernel, bias, window, groups)
    cropped = [(before, after - n) for (before, after), n in zip(window.pads, _each(x.ndim - 2, extra), strict=True)]
    return windows.conv_transposed(x, kernel, bias, window._replace(pads=cropped), groups)


def _max_pool(rank: int, out: Out, x: Array, sizes: Any, strides: Any, pads: Any, dilations: Any, ceil: bool) -> Array:
    return windows.max_pool(x, _window(rank, sizes, strides, pads, dilations), ceil)


def _average_pool(
    rank: int, out: Out, x: Array, sizes: Any, strides: Any, pads: Any, ceil: bool, count: bool, divisor: Any = None
) -> Array:
    window = _window(rank, sizes, strides, pads)
    return windows.sum_pool(x, window, ceil) / divisor if divisor else windows.average_pool(x, window, ceil, count)


def _adaptive_average(rank: int, out: Out, x: Array, _: Any) -> Array:
    return windows.adaptive_pool(x, out.shape[-rank:], jnp.mean)


def _adaptive_max(rank: int, out: Out, x: Array, _: Any) -> tuple[Array, None]:
    return windows.adaptive_pool(x, out.shape[-rank:], jnp.max), None


def _with_batch(fn: Callable[[Array], Array], x: Array, rank: int) -> Array:
    return fn(x) if x.ndim == rank else fn(x[None])[0]


def _unfold(out: Out, x: Array, sizes: Any, dilations: Any, pads: Any, strides: Any) -> Array:
    return _with_batch(lambda x: windows.patches(x, _window(2, sizes, strides, pads, dilations)), x, 4)


def _fold(out: Out, x: Array, _: Any, sizes: Any, dilations: Any, pads: Any, strides: Any) -> Array:
    window = _window(2, sizes, strides, pads, dilations)
    return _with_batch(lambda x: windows.add_patches(x, out.shape[-2:], window), x, 3)


def _layer_norm(out: Out, x: Array, shape: Sequence[int], scale: Any, shift: Any, epsilon: float, _: bool) -> Array:
    return norms.affine(norms.standardise(x, range(-len(shape), 0), epsilon)[0], scale, shift)


def _rms_norm(out: Out, x: Array, shape: Sequence[int], scale: Any, epsilon: float | None) -> Array:
    default = float(jnp.finfo(norms.working_dtype(x.dtype)).eps)
    return norms.rms_norm(x, range(-len(shape), 0), scale, default if epsilon is None else epsilon)


def _channel_norm(batch_axes: Sequence[int]) -> Rule:
    def rule(out: Out, x: Array, scale: Any, shift: Any, mean: Any, variance: Any, *settings: Any) -> Array:
        from_input, _, epsilon, _ = settings
        if not from_input:
            return norms.batch_norm(x, scale, shift, mean, variance, epsilon)
        if mean is not None:
            raise NotImplementedError("it would update its running statistics")
        return norms.per_channel(norms.standardise(x, [*batch_axes, *range(2, x.ndim)], epsilon)[0], scale, shift)

    return rule


def _weight_norm(out: Out, direction: Array, size: Array, axis: int) -> Array:
    others = tuple(k for k in range(direction.ndim) if axis == -1 or k != axis % direction.ndim)
    return direction * (size / norms.vector_norm(direction, 2, others, keepdims=True))


def _distances(out: Out, x: Array, y: Array, order: float, mode: int | None) -> Array:
    """PyTorch also takes the product when only `x` has many rows. Those are time, so here they do not count."""
    return dense.distances(x, y, order, by_product=order == 2 and (mode == 1 or (not mode and y.shape[-2] > 25)))


def _attention(
    out: Out, q: Array, k: Array, v: Array, mask: Any, dropout: float, causal: bool, scale: Any = None, **_: bool
) -> Array:
    if dropout:
        raise NotImplementedError("dropout draws random numbers; pass dropout_p=0")
    return dense.attention(q, k, v, mask, causal, scale)


def _recurrent(
    cell: recurrent.Cell, out: Out, x: Array, start: Any, flat: Sequence[Array], *settings: Any
) -> list[Array]:
    has_bias, layers, dropout, training, bidirectional, batch_first = settings
    if dropout and training:
        raise NotImplementedError("dropout draws random numbers")
    start, directions = start if isinstance(start, tuple) else (start,), 2 if bidirectional else 1
    count, finals = len(flat) // (layers * directions), []
    x = x.swapaxes(0, 1) if batch_first else x
    for layer in range(layers):
        ys = []
        for direction in range(directions):
            k = layer * directions + direction
            own: list[Any] = list(flat[k * count : (k + 1) * count])
            weights = recurrent.Weights(*(own if has_bias else [*own[:2], None, None, *own[2:]]))
            y, final = recurrent.run(cell, weights, x, tuple(state[k] for state in start), reverse=direction == 1)
            ys.append(y)
            finals.append(final)
        x = jnp.concatenate(ys, -1)
    return [x.swapaxes(0, 1) if batch_first else x, *(jnp.stack(states) for states in zip(*finals, strict=True))]


_BY_RANK: dict[str, Rule] = {
    "max_pool": _max_pool,
    "avg_pool": _average_pool,
    "adaptive_avg_pool": _adaptive_average,
    "adaptive_max_pool": _adaptive_max,
}
RULES = table(
    {
        **{f"{name}{rank}d": functools.partial(rule, rank) for name, rule in _BY_RANK.items() for rank in (1, 2, 3)},
        "linear": lambda out, x, weight, bias: dense.linear(x, weight, bias),
        "matmul mm bmm mv dot": lambda out, x, y: jnp.matmul(x, y),
        "addmm baddbmm addmv": lambda out, base, x, y, alpha=1, beta=1: dense.add_product(base, x, y, alpha, beta),
        "einsum": lambda out, equation, xs, path=None: jnp.einsum(equation, *xs),
        "cdist": _distances,
        "convolution": _convolution,
        "im2col": _unfold,
        "col2im": _fold,
        "layer_norm": _layer_norm,
        "rms_norm": _rms_norm,
        "group_norm": lambda out, x, groups, scale, shift, epsilon, _: norms.group_norm(
            x, groups, scale, shift, epsilon
        ),
        "batch_norm": _channel_norm([0]),
        "instance_norm": _channel_norm([]),
        "_weight_norm": _weight_norm,
        "scaled_dot_product_attention": _attention,
        "gru.input": functools.partial(_recurrent, recurrent.gru),
        "lstm.input": functools.partial(_recurrent, recurrent.lstm),
        "rnn_tanh.input": functools.partial(_recurrent, recurrent.plain(jnp.tanh)),
        "rnn_relu.input": functools.partial(_recurrent, recurrent.plain(jax.nn.relu)),
    }
)
