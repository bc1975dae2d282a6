"""Views, and writes through them.

JAX has no aliases. So a view remembers what it looks into: a write to it becomes a new value of that, and a read
takes the view again if that has changed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from pulsejax._frontends.torch import private
from pulsejax._frontends.torch.values import Call, Value

aten = torch.ops.aten


@dataclasses.dataclass(eq=False, slots=True)
class Place:
    """What a tensor holds now. For a view, `value` is `view` applied to what `parent` held when it was `seen`."""

    value: Value
    owner: str | None = None  # set if the memory outlives the call
    parent: Place | None = None
    view: Call | None = None
    seen: Value | None = None

    def read(self) -> Value:
        chain, place = [], self
        while place.parent is not None:
            chain.append(place)
            place = place.parent
        current = place.value
        for place in reversed(chain):
            if place.seen is not current and (view := place.view) is not None:
                call = Call(view.op, (current, *view.args[1:]), view.kwargs, view.line)
                call.outputs = [Value(place.value.shape, place.value.dtype, current.is_fixed, call)]
                place.seen, place.value = current, call.outputs[0]
            current = place.value
        return current


def _reshaped(whole: torch.Tensor, part: torch.Tensor, *_: Any) -> torch.Tensor:
    return part.reshape(whole.shape)


def _unpermuted(whole: torch.Tensor, part: torch.Tensor, order: list[int]) -> torch.Tensor:
    return part.permute(sorted(range(whole.ndim), key=lambda k: order[k] % whole.ndim))


# For each view: the new whole, given the old one, the new part, and the view's other arguments.
WRITE_BACK: dict[private.Op, Callable[..., torch.Tensor]] = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
    aten.permute.default: _unpermuted,
    aten.transpose.int: lambda whole, part, *axes: part.transpose(*axes),
    aten.t.default: lambda whole, part: part.t(),
    aten.view_as_real.default: lambda whole, part: torch.complex(part[..., 0], part[..., 1]),
    aten.view_as_complex.default: lambda whole, part: torch.view_as_real(part),
    aten.expand.default: _reshaped,  # PyTorch allows the write only if nothing was repeated
    **dict.fromkeys([aten.view.default, aten.alias.default, aten.detach.default, aten.unsqueeze.default], _reshaped),
    **dict.fromkeys([aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims], _reshaped),
}


def _split_with_sizes(x: torch.Tensor, sizes: list[int], axis: int = 0) -> list[torch.Tensor]:
    if sum(sizes) != x.shape[axis]:
        raise RuntimeError(f"cannot split {x.shape[axis]} into {sizes}")
    parts, start = [], 0
    for size in sizes:
        parts.append(aten.slice.Tensor(x, axis, start, start + size))
        start += size
    return parts


def _split(x: torch.Tensor, size: int, axis: int = 0) -> list[torch.Tensor]:
    return [aten.slice.Tensor(x, axis, start, start + size) for start in range(0, max(x.shape[axis], 1), size)]


# These leave only views with one result, and no lazy conjugates.
REWRITES: dict[private.Op, Callable[..., Any]] = {
    aten.split.Tensor: _split,
    aten.unsafe_split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: lambda x, axis=0: [x.select(axis, k) for k in range(x.shape[axis])],
    aten._unsafe_view.default: aten.view.default,
    aten._conj.default: lambda x: torch.complex(x.real, -x.imag),
    aten._conj_physical.default: lambda x: torch.complex(x.real, -x.imag),
}
