"""What an operation returns, found by PyTorch on tensors without data. It raises where the real one would."""

import functools
from typing import Any, NamedTuple

import torch

from pulsejax._frontends.torch import private
from pulsejax._frontends.torch.values import mapped

aten = torch.ops.aten


def results(op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Meta tensors, which the caller must not change."""
    return _results(op, _Call(args, kwargs))


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Call:
    """Arguments without their data, as a key. It compares by text, since 1, 1.0 and True give different dtypes."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        layout = lambda x: _Layout(tuple(x.shape), x.stride(), x.dtype)
        self._text = repr(mapped(torch.Tensor, layout, (args, kwargs)))
        self.arguments: Any = args, kwargs

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._text == other._text


def meta(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@functools.lru_cache(maxsize=4096)
def _results(op: private.Op, call: _Call) -> Any:
    hollow = lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    args, kwargs = mapped(torch.Tensor, hollow, call.arguments)
    call.arguments = None  # the cache keeps its keys
    if any(p.name == "device" for p in private.parameters(op)):
        kwargs["device"] = torch.device("meta")
    run: Any = _OWN.get(op, op)
    return run(*args, **kwargs)


def _recurrent(op: private.Op, x: torch.Tensor, *rest: Any) -> Any:
    """PyTorch would loop over time."""
    axis = 1 if rest[-1] else 0
    y, *state = op(x.narrow(axis, 0, 1), *rest)
    return meta((*x.shape[:2], y.shape[2]), y.dtype), *state


def _view(x: torch.Tensor, shape: Any) -> torch.Tensor:
    """Fused CPU kernels lay their results out differently, so a view that works there may not work here."""
    return x.reshape(shape)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    batch = torch.broadcast_shapes(query.shape[:-2], (*key.shape[:-3], 1) if key.ndim > 2 else ())
    return meta((*batch, query.shape[-2], value.shape[-1]), query.dtype)


def _istft(
    z: torch.Tensor,
    size: int,
    hop: int | None = None,
    window_size: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> torch.Tensor:
    """PyTorch would read the window."""
    natural = size + (hop or size // 4) * (z.shape[-1] - 1) - (size // 2 * 2 if center else 0)
    if not z.is_complex() or (length or natural) < 1:
        raise RuntimeError(f"istft needs a complex spectrum that is long enough, not {z.dtype}{list(z.shape)}")
    return meta((*z.shape[:-2], length or natural), z.dtype if return_complex else z.dtype.to_real())


_OWN: dict[private.Op, Any] = {
    aten.view.default: _view,
    aten.scaled_dot_product_attention.default: _attention,
    aten.istft.default: _istft,
    **{
        op: functools.partial(_recurrent, op)
        for op in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
    },
}
