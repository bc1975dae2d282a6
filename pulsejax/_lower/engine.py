"""Run one step's tiles on arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._index.coords import coordinates, unending
from pulsejax._index.expr import Atom, both, evaluate, ge, leaves
from pulsejax._lower.tuning import Product
from pulsejax._plan import meaning
from pulsejax._plan.delays import AT_END
from pulsejax._plan.frame import Frame
from pulsejax._plan.ops import where
from pulsejax._plan.plan import Plan
from pulsejax._plan.values import Grid, Read, Tile


@jax.custom_jvp
def _guard(x: Any, real: Any) -> Any:
    """Under differentiation, frames that do not exist become 1 and take no part. Otherwise 0 * inf would be NaN."""
    return x


@_guard.defjvp
def _(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    x, real = primals
    return where(real, x, 1), where(real, tangents[0], 0)


class Engine:
    """`arrays` starts with what the step is given, and gains each tile as it is computed."""

    def __init__(self, plan: Plan, frame: Frame, arrays: dict[Any, Any], clock: Any, rest: Any, guarded: bool) -> None:
        self.plan, self.frame, self.arrays, self.guarded = plan, frame, arrays, guarded
        self._scalars = {frame.clock.atom: clock} | dict.fromkeys(leaves(frame.rest), rest)
        self._known: dict[int, dict[Atom, Any]] = {}
        self._safe: dict[Read, Any] = {}

    def run(self, tiles: Mapping[Any, Tile]) -> None:
        # The user's function met the host's promotion rules when it was traced. This is bookkeeping around it.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            for key, tile in tiles.items():
                if key not in self.arrays and not isinstance(key, Grid):
                    computes = self.guarded and self._computes(key)
                    self.arrays[key] = tile.compute(*(self._guarded(k) if computes else self[k] for k in tile.inputs))

    def __getitem__(self, key: Any) -> Any:
        if key not in self.arrays:
            self.arrays[key] = self._grid(key)
        return self.arrays[key]

    def _grid(self, grid: Grid) -> Any:
        known = dict(self._scalars) if grid.data else self._known.setdefault(len(grid.shape), dict(self._scalars))
        for u, values in zip(coordinates(grid.shape, "u"), np.indices(grid.shape, np.int32, sparse=True), strict=True):
            known.update(dict.fromkeys(leaves(u), values))
        for variable, read in grid.data:
            known.update(dict.fromkeys(leaves(variable), jnp.asarray(self[read]).astype(np.int32)))
        result = evaluate(unending(grid.formula), known)
        if not isinstance(result, jax.Array):
            result = np.asarray(result).astype(np.int32)
        return result if result.ndim == len(grid.shape) else result.reshape((1,) * len(grid.shape))

    def _computes(self, key: Any) -> bool:
        if isinstance(key, Product):
            return True
        if not isinstance(key, Read) or key.zeroed or key.value.op.moves or key.value.name in ("add", "sub"):
            return False
        return key.value not in self.plan.delays.delay or key.spans[0] == self.plan.own_span(key.value, self.frame)

    def _guarded(self, key: Any) -> Any:
        if not isinstance(key, Read) or key.zeroed or not key.value.timed or not _is_inexact(key.value.dtype):
            return self[key]
        if key not in self._safe:
            real, ready = self.frame.exists(key.value.shape, key.spans), self.plan.delays.ready.get(key.value, 0)
            if self.frame.last is None and ready != AT_END:
                real = both(real, ge(self.frame.clock + self.frame.width, int(ready)))
            flags = None if real == 1 else self[Grid(real, key.value.tile_shape(key.spans))]
            self._safe[key] = self[key] if flags is None else _guard(self[key], flags)
        return self._safe[key]


def _is_inexact(dtype: Any) -> bool:
    return meaning.is_float(dtype) or (dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating))
