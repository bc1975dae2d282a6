"""The state as `Stream` and `Pool` hold it: in few buffers, with rings, and with caches in the lowering's layout."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._lower.program import Program, State

_PACKED_BYTES = 2**13  # a larger buffer costs more to copy than to pass


class Packing:
    """Every argument of a call costs time, so small buffers travel as one. It works on NumPy and on JAX arrays."""

    def __init__(self, program: Program, logical: State) -> None:
        self._program, example, layouts = program, jax.eval_shape(program.physical, logical), program.layouts
        leaves, self._tree = jax.tree.flatten(example)
        self._dtypes = [x.dtype for x in leaves]
        self._leaves: list[Any] = [jax.ShapeDtypeStruct(x.shape, _whole_bytes(x.dtype)) for x in leaves]
        orders = [None, None] + [o for o, b in zip(layouts, example.buffers, strict=True) for _ in jax.tree.leaves(b)]
        self._orders = [tuple(order or range(x.ndim)) for order, x in zip(orders, self._leaves, strict=True)]
        groups: dict[Any, list[int]] = {}
        for k, x in enumerate(self._leaves):
            groups.setdefault(_carrier(x.dtype) if x.size * x.dtype.itemsize <= _PACKED_BYTES else k, []).append(k)
        self._groups = list(groups.values())

    def pack(self, state: State) -> list[Any]:
        return self.pack_physical(self._program.physical(state))

    def unpack(self, packed: Sequence[Any]) -> State:
        return self._program.logical(self.unpack_physical(packed))

    def pack_physical(self, state: State) -> list[Any]:
        pairs = zip(jax.tree.leaves(state), self._orders, strict=True)
        leaves = [_cast(x.transpose(order), _whole_bytes(x.dtype)) for x, order in pairs]
        join = np.concatenate if all(isinstance(x, np.ndarray) for x in leaves) else jax.numpy.concatenate
        return [
            leaves[ks[0]] if len(ks) == 1 else join([leaves[k].ravel().view(_carrier(leaves[k].dtype)) for k in ks])
            for ks in self._groups
        ]

    def unpack_physical(self, packed: Sequence[Any]) -> State:
        leaves = list(self._leaves)
        for ks, buffer in zip(self._groups, packed, strict=True):
            start = 0
            for k in ks:
                shape = [leaves[k].shape[axis] for axis in self._orders[k]]
                stop = start + math.prod(shape)
                x = buffer if len(ks) == 1 else buffer[start:stop].view(leaves[k].dtype).reshape(shape)
                leaves[k], start = x.transpose(np.argsort(self._orders[k]).tolist()), stop
        return jax.tree.unflatten(self._tree, map(_cast, leaves, self._dtypes))


def _cast(x: Any, dtype: np.dtype) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def _whole_bytes(dtype: np.dtype) -> np.dtype:
    """XLA has several layouts for types narrower than a byte, and a program's need not be that of its argument."""
    is_narrow = dtype != bool and jax.dtypes.itemsize_bits(dtype) < 8
    return np.dtype(np.float16) if is_narrow else dtype


def _carrier(dtype: np.dtype) -> np.dtype:
    """The clock and the flags ride among the floats. Their bits are only ever moved."""
    return np.dtype(np.float32) if dtype == np.int32 else dtype
