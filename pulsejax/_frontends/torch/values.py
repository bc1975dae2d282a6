"""The recorded graph, and what PyTorch can compute of it without any input."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from pulsejax._errors import Line
from pulsejax._frontends.torch import private

MOST_ELEMENTS = 2**25  # in a value that Python reads


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """The result number `slot` of `call`, a `literal`, or else an input or a weight."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_fixed: bool  # it follows from shapes and constants alone
    call: Call | None = None
    slot: int = 0
    literal: torch.Tensor | None = None

    @classmethod
    def of(cls, literal: torch.Tensor) -> Value:
        return cls(tuple(literal.shape), literal.dtype, True, literal=literal)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    op: private.Op
    args: tuple[Any, ...]  # with values in place of tensors
    kwargs: dict[str, Any]
    line: Line | None
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        return list(found(Value, (self.args, self.kwargs)))


def mapped(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """An operation's arguments, with each item of this kind changed. Lists become tuples."""
    if isinstance(tree, (list, tuple)):
        return tuple([mapped(kind, change, item) for item in tree])
    if isinstance(tree, dict):
        return {key: mapped(kind, change, item) for key, item in tree.items()}
    return change(tree) if isinstance(tree, kind) else tree


def found(kind: type, tree: Any) -> Iterator[Any]:
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from found(kind, item)
    elif isinstance(tree, kind):
        yield tree


def calls_behind(values: Iterable[Value], stop: Callable[[Value], bool]) -> list[Call]:
    """The calls that lead to `values`, each after its inputs. Without recursion: graphs are deep."""
    order: list[Call] = []
    seen: set[Call] = set()
    stack: list[Value | Call] = list(values)
    while stack:
        item = stack.pop()
        if isinstance(item, Call):
            order.append(item)
        elif item.call is not None and item.call not in seen and not stop(item):
            seen.add(item.call)
            stack += [item.call, *item.call.inputs]
    return order


def evaluate(value: Value) -> torch.Tensor:
    """A fixed value, computed by PyTorch."""
    calls = calls_behind([value], lambda v: v.literal is not None)
    if (largest := max((v.size for call in calls for v in call.outputs), default=0)) > MOST_ELEMENTS:
        raise MemoryError(f"Python reads a value here that is computed from {largest} elements")
    known: dict[Value, torch.Tensor] = {}
    read = lambda v: known[v] if v.literal is None else v.literal
    with private.unrecorded():
        for call in calls:
            args, kwargs = mapped(Value, read, (call.args, call.kwargs))
            if call.op is torch.ops.aten.view.default:  # strides are not replayed
                result = args[0].reshape(args[1])
            else:
                result = call.op(*args, **kwargs)
            known.update(zip(call.outputs, found(torch.Tensor, result), strict=True))
    return read(value)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """It may share the tensor's memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy(force=True).astype(jnp.bfloat16)
    return tensor.numpy(force=True)


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """JAX's default integer stands for PyTorch's."""
    return torch.int64 if dtype == np.int32 else getattr(torch, dtype.name)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A copy."""
    readable = array.astype(np.float32) if array.dtype == jnp.bfloat16 else array
    return torch.tensor(readable, dtype=torch_dtype(array.dtype))
