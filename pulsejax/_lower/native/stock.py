"""One model's arrays. Code never sees the elements of a `Weight`, so every model of a plan can run the same code."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

ALIGNMENT = 64
_CHUNK_BYTES = 2**25  # large enough that NumPy asks for huge pages; pages that are never touched cost nothing


@dataclasses.dataclass(eq=False, frozen=True)
class Weight:
    """A row-major array that follows from a model's arguments."""

    shape: tuple[int, ...]
    dtype: np.dtype
    make: Callable[[Stock], np.ndarray]
    narrower: tuple[np.dtype, ...] = ()  # 16-bit types that hold every element exactly


def aligned_zeros(size: int) -> np.ndarray:
    block = np.zeros(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Stock:
    def __init__(self, arguments: Sequence[Any] = ()) -> None:
        self.arguments = arguments
        self._made: dict[Callable[[Stock], Any], Any] = {}
        self._free = aligned_zeros(0)
        self._used = 0

    def __getitem__(self, x: np.ndarray | Weight) -> np.ndarray:
        return self.once(x.make) if isinstance(x, Weight) else x

    def once(self, make: Callable[[Stock], Any]) -> Any:
        if make not in self._made:
            self._made[make] = make(self)
        return self._made[make]

    def allocate(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Zeros, right after the last array, so that a step reads memory in order."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = aligned_zeros(padded(max(size, _CHUNK_BYTES if self._used + size > 2**20 else 2**20)))
        block, self._free, self._used = self._free[:size], self._free[padded(size) :], self._used + size
        return block.view(dtype).reshape(shape)


def results_of(make: Callable[[Stock], Sequence[Any]], types: Sequence[Any]) -> list[Weight]:
    """Weights that are made together."""

    def result(k: int) -> Callable[[Stock], np.ndarray]:
        return lambda stock: np.asarray(stock.once(make)[k], order="C")

    return [Weight(x.shape, x.dtype, result(k)) for k, x in enumerate(types)]
