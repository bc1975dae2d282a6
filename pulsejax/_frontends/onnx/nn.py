"""ONNX's layers: products, convolution, pooling, norms, attention and recurrences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pulsejax._frontends.layers import dense, indexing, norms, recurrent, windows
from pulsejax._frontends.layers.windows import Window
from pulsejax._frontends.onnx.rule import DISPUTED, Rule, require

_WINDOW = "auto_pad dilations kernel_shape pads strides"


def _window(sizes: Sequence[int], *, strides: Any = None, dilations: Any = None, pads: Any = None, **_: Any) -> Window:
    rank = len(sizes)
    pairs = list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank
    return Window(sizes, strides or [1] * rank, dilations or [1] * rank, pairs)


def _halves(totals: Sequence[int], auto_pad: str) -> list[tuple[int, int]]:
    return [(n // 2, n - n // 2) if auto_pad == "SAME_UPPER" else (n - n // 2, n // 2) for n in totals]


def _sliding(x: Array, sizes: Sequence[int], *, auto_pad: str = "NOTSET", **settings: Any) -> Window:
    require(auto_pad=(auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    window = _window(sizes, **settings)
    if auto_pad.startswith("SAME"):
        if max(window.dilations) > 1:
            raise NotImplementedError(f"auto_pad={auto_pad!r} and dilations, {DISPUTED},")
        axes = zip(x.shape[2:], window.strides, window.spans, strict=True)
        window = window._replace(pads=_halves([max(span - 1 - (n - 1) % step, 0) for n, step, span in axes], auto_pad))
    return window


def _conv(x: Array, kernel: Array, bias: Array | None = None, *, group: int = 1, **settings: Any) -> Array:
    y = windows.conv(x, kernel, bias, _sliding(x, kernel.shape[2:], **settings), group)
    if 0 in y.shape[2:]:
        raise ValueError(f"an input of {list(x.shape)} is too short for a kernel of {list(kernel.shape)}")
    return y


def _conv_transposed(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Any = None,
    output_shape: Any = None,
    **settings: Any,
) -> Array:
    window, extra = _window(kernel.shape[2:], **settings), output_padding or [0] * (x.ndim - 2)
    axes, pads = list(zip(x.shape[2:], window.strides, window.spans, extra, strict=True)), window.pads
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(axes) :] if output_shape else [n * step for n, step, _, _ in axes]
        totals = [(n - 1) * step + span + more - size for (n, step, span, more), size in zip(axes, wanted, strict=True)]
        pads = _halves([max(n, 0) for n in totals], auto_pad)
        extra = [more - min(n, 0) for more, n in zip(extra, totals, strict=True)]
    pads = [(before, after - more) for (before, after), more in zip(pads, extra, strict=True)]
    return windows.conv_transposed(x, kernel, bias, window._replace(pads=pads), group)


def _max_pool(x: Array, *, kernel_shape: Any, ceil_mode: int = 0, storage_order: int = 0, **settings: Any) -> Array:
    return windows.max_pool(x, _sliding(x, kernel_shape, **settings), bool(ceil_mode))


def _average_pool(
    x: Array, *, kernel_shape: Any, ceil_mode: int = 0, count_include_pad: int = 0, **settings: Any
) -> Array:
    if ceil_mode and count_include_pad and max(settings.get("dilations", [1])) > 1:
        raise NotImplementedError(f"ceil_mode, count_include_pad and dilations, {DISPUTED},")
    return windows.average_pool(x, _sliding(x, kernel_shape, **settings), bool(ceil_mode), bool(count_include_pad))


def _norm_pool(x: Array, *, kernel_shape: Any, ceil_mode: int = 0, p: int = 2, **settings: Any) -> Array:
    return windows.sum_pool(abs(x) ** p, _sliding(x, kernel_shape, **settings), bool(ceil_mode)) ** (1 / p)


def _fold(x: Array, image: list[int], block: list[int], **settings: Any) -> Array:
    return windows.add_patches(x, image, _window(block, **settings))


def _gemm(
    a: Array, b: Array, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    return dense.add_product(c, a.mT if transA else a, b.mT if transB else b, alpha, beta).astype(a.dtype)


def _batch_norm(
    x: Array, *stats: Any, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0
) -> Array:
    require(training_mode=(training_mode, 0), spatial=(spatial, 1))
    scale, shift, mean, variance = stats
    return norms.batch_norm(x, scale, shift, mean, variance, epsilon).astype(x.dtype)


def _instance_norm(x: Array, scale: Array, shift: Array, *, epsilon: float = 1e-5) -> Array:
    return norms.per_channel(norms.standardise(x, range(2, x.ndim), epsilon)[0], scale, shift).astype(x.dtype)


def _group_norm(x: Array, *affine: Array, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    require(stash_type=(stash_type, 1))
    scale, shift = (jnp.repeat(v, x.shape[1] // len(v)) for v in affine)  # per group before opset 21
    return norms.group_norm(x, num_groups, scale, shift, epsilon).astype(x.dtype)


def _layer_norm(
    x: Array, scale: Array, shift: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array, Array]:
    require(stash_type=(stash_type, 1))
    y, mean, factor = norms.standardise(x, range(axis % x.ndim, x.ndim), epsilon)
    return norms.affine(y.astype(x.dtype), scale, shift), mean.astype(jnp.float32), factor.astype(jnp.float32)


def _rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    require(stash_type=(stash_type, 1))
    return norms.rms_norm(x, range(axis % x.ndim, x.ndim), scale, epsilon).astype(scale.dtype)


def _unit_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norm = norms.vector_norm(x, p, (axis,), keepdims=True)
    return (x / jnp.where(norm == 0, 1, norm)).astype(x.dtype)


def _response_norm(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    wide = x.astype(norms.working_dtype(x.dtype))
    window = Window([size], [1], [1], [((size - 1) // 2, size // 2)])
    squares = jnp.moveaxis(windows.sum_pool(jnp.moveaxis(wide * wide, 1, -1), window, round_up=False), -1, 1)
    return (wide / (bias + alpha / size * squares) ** beta).astype(x.dtype)


def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *caches: Any,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
) -> Array:
    if any(cache is not None for cache in caches):
        raise NotImplementedError("past_key, past_value or nonpad_kv_seqlen")
    is_flat = q.ndim == 3
    if is_flat:
        pairs = (q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads)
        q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x, heads in pairs)
    if mask is not None and mask.shape[-1] < k.shape[2]:
        mask = indexing.pad(mask, [(0, k.shape[2] - mask.shape[-1])], value=False if mask.dtype == bool else -jnp.inf)
    y = dense.attention(q, k, v, mask, bool(is_causal), scale, softcap)
    return y.swapaxes(1, 2).reshape(y.shape[0], y.shape[2], -1) if is_flat else y


def _recurrent(
    cell: recurrent.Cell, order: Sequence[int], inputs: Sequence[Any], direction: str, layout: int
) -> list[Array]:
    """`order` lists ONNX's gates in the layer's order. `inputs` end with the peepholes."""
    x, w, r, bias, lengths, *start, peepholes = inputs
    require(direction=(direction, "forward", "reverse", "bidirectional"))
    if lengths is not None:
        raise NotImplementedError("sequence_lens")
    if layout:
        x, *start = (None if v is None else v.swapaxes(0, 1) for v in (x, *start))
    gates = lambda stacked: jnp.concatenate([jnp.split(stacked, len(order))[k] for k in order])
    ys, finals = [], []
    for k in range(len(w)):
        biases = [] if bias is None else map(gates, jnp.split(bias[k], 2))
        weights = recurrent.Weights(gates(w[k]), gates(r[k]), *biases)
        if peepholes is not None:
            weights = weights._replace(peepholes=peepholes[k].reshape(3, -1)[jnp.array([0, 2, 1])])
        state = tuple(jnp.zeros((x.shape[1], r.shape[-1]), x.dtype) if v is None else v[k] for v in start)
        y, final = recurrent.run(cell, weights, x, state, reverse=k == 1 or direction == "reverse")
        ys.append(y)
        finals.append(final)
    y, states = jnp.stack(ys, 1), [jnp.stack(states, layout) for states in zip(*finals, strict=True)]
    return [jnp.moveaxis(y, 2, 0) if layout else y, *states]


def _padded(inputs: Sequence[Any], count: int) -> list[Any]:
    return [*inputs, *[None] * (count - len(inputs))]


def _rnn(
    *inputs: Any, hidden_size: int = 0, direction: str = "forward", layout: int = 0, activations: Any = None
) -> Any:
    require(activations=(activations, None, ["Tanh"], ["Tanh"] * 2, ["Relu"], ["Relu"] * 2))
    cell = recurrent.plain(jax.nn.relu if activations and "Relu" in activations else jnp.tanh)
    return _recurrent(cell, [0], _padded(inputs, 7), direction, layout)


def _gru(
    *inputs: Any,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Any = None,
    linear_before_reset: int = 0,
) -> list[Array]:
    require(activations=(activations, None, *(["Sigmoid", "Tanh"] * n for n in (1, 2))))
    cell = functools.partial(recurrent.gru, reset_first=not linear_before_reset)
    return _recurrent(cell, [1, 0, 2], _padded(inputs, 7), direction, layout)


def _lstm(
    *inputs: Any,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Any = None,
    input_forget: int = 0,
) -> list[Array]:
    require(activations=(activations, None, *(["Sigmoid", "Tanh", "Tanh"] * n for n in (1, 2))))
    require(input_forget=(input_forget, 0))
    return _recurrent(recurrent.lstm, [0, 2, 3, 1], _padded(inputs, 8), direction, layout)


def _over_positions(reduce: Callable[..., Array]) -> Rule:
    return Rule(lambda x: reduce(x, tuple(range(2, x.ndim)), keepdims=True))


RULES = {
    "MatMul": Rule(lambda a, b: a @ b),
    "Gemm": Rule(_gemm),
    "Einsum": Rule(lambda *xs, equation: jnp.einsum(equation, *xs)),
    "Conv": Rule(_conv, settings=_WINDOW),
    "ConvTranspose": Rule(_conv_transposed, settings=_WINDOW),
    "MaxPool": Rule(_max_pool, settings=_WINDOW),
    "AveragePool": Rule(_average_pool, settings=_WINDOW),
    "LpPool": Rule(_norm_pool, settings=_WINDOW),
    "GlobalAveragePool": _over_positions(jnp.mean),
    "GlobalMaxPool": _over_positions(jnp.max),
    "Col2Im": Rule(_fold, "image block", "dilations pads strides"),
    "BatchNormalization": Rule(_batch_norm),
    "InstanceNormalization": Rule(_instance_norm),
    "GroupNormalization": Rule(_group_norm),
    "LayerNormalization": Rule(_layer_norm),
    "RMSNormalization": Rule(_rms_norm),
    "LpNormalization": Rule(_unit_norm),
    "LRN": Rule(_response_norm),
    "Attention": Rule(_attention),
    "RNN": Rule(_rnn),
    "GRU": Rule(_gru),
    "LSTM": Rule(_lstm),
}
