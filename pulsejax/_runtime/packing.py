"""The state as the XLA engine holds it: in few buffers, with rings, and with caches in the lowering's layout."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._define.arrays import Array
from pulsejax._lower.program import Program, State
from pulsejax._trace.run import is_key

_PACKED_BYTES = 2**13  # a larger buffer costs more to copy than to pass


class Bundle:
    """Every argument of a call costs time, so small arrays travel as one. It works on NumPy and on JAX arrays."""

    def __init__(self, types: Sequence[Any]) -> None:
        self._types = [(x.shape, x.dtype) for x in types]
        groups: dict[Any, list[int]] = {}
        for k, (shape, dtype) in enumerate(self._types):
            is_small = not is_key(dtype) and math.prod(shape) * dtype.itemsize <= _PACKED_BYTES
            groups.setdefault(_carrier(_whole_bytes(dtype)) if is_small else k, []).append(k)
        self._groups = list(groups.values())

    def __len__(self) -> int:
        return len(self._groups)

    def pack(self, arrays: Sequence[Array]) -> list[Any]:
        def joined(parts: list[Array]) -> Any:
            is_traced = any(isinstance(x, jax.core.Tracer) for x in parts)
            flat = [(x if is_traced else np.asarray(x)).ravel().view(_carrier(x.dtype)) for x in parts]
            return jax.numpy.concatenate(flat) if is_traced else np.concatenate(flat)

        wide = [_cast(x, _whole_bytes(x.dtype)) for x in arrays]
        return [wide[ks[0]] if len(ks) == 1 else joined([wide[k] for k in ks]) for ks in self._groups]

    def unpack(self, packed: Sequence[Array]) -> list[Any]:
        arrays: list[Any] = [None] * len(self._types)
        for ks, buffer in zip(self._groups, packed, strict=True):
            start = 0
            for k in ks:
                shape, dtype = self._types[k]
                stop = start + math.prod(shape)
                x = buffer if len(ks) == 1 else buffer[start:stop].view(_whole_bytes(dtype)).reshape(shape)
                arrays[k], start = _cast(x, dtype), stop
        return arrays


class Packing:
    """First come the `changing` buffers, and then those of what is `derived` from the controls."""

    def __init__(self, program: Program, logical: State) -> None:
        self._program, example = program, jax.eval_shape(program.physical, logical)
        leaves, self._tree = jax.tree.flatten(example._replace(derived=()))
        buffers = zip(program.layouts, example.buffers, strict=True)
        orders = [None, None, *(order for order, buffer in buffers for _ in jax.tree.leaves(buffer))]
        self._orders = [tuple(order or range(x.ndim)) for order, x in zip(orders, leaves, strict=True)]
        self.changing, self.derived = Bundle(jax.eval_shape(self._laid_out, leaves)), Bundle(example.derived)

    def _laid_out(self, leaves: Sequence[Array]) -> list[Any]:
        return [x.transpose(order) for x, order in zip(leaves, self._orders, strict=True)]

    def pack(self, state: State) -> list[Any]:
        return self.pack_changing(self._program.physical(state)) + self.derived.pack(state.derived)

    def unpack(self, packed: Sequence[Array]) -> State:
        return self._program.logical(self.unpack_physical(packed))

    def pack_changing(self, physical: State) -> list[Any]:
        return self.changing.pack(self._laid_out(jax.tree.leaves(physical._replace(derived=()))))

    def unpack_physical(self, packed: Sequence[Array]) -> State:
        count = len(self.changing)
        pairs = zip(self.changing.unpack(packed[:count]), self._orders, strict=True)
        state = jax.tree.unflatten(self._tree, [x.transpose(np.argsort(order).tolist()) for x, order in pairs])
        return state._replace(derived=tuple(self.derived.unpack(packed[count:])))


def _cast(x: Any, dtype: np.dtype) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def _whole_bytes(dtype: np.dtype) -> np.dtype:
    """XLA has several layouts for types narrower than a byte, and a program's need not be that of its argument."""
    is_narrow = dtype != bool and not is_key(dtype) and jax.dtypes.itemsize_bits(dtype) < 8
    return np.dtype(np.float16) if is_narrow else dtype


def _carrier(dtype: np.dtype) -> np.dtype:
    """The clock and the flags ride among the floats. Their bits are only ever moved."""
    return np.dtype(np.float32) if dtype == np.int32 else dtype
