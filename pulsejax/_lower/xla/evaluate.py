"""Evaluate one step's tiles on JAX arrays."""

import functools
from collections.abc import Mapping
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._define.arrays import Array
from pulsejax._index.coords import coordinates, unending
from pulsejax._index.expr import Atom, atoms, evaluate, leaves
from pulsejax._index.intervals import INT32, as_comparison
from pulsejax._ir import nodes
from pulsejax._ir.monoids import is_integral
from pulsejax._ir.nested import Body, ByBlocks, ByFill
from pulsejax._ir.steps import Grid, Key, Read, Tick, Tile, Tiles, result_type
from pulsejax._lower.presence import Presence
from pulsejax._lower.rings import RingRead, RingWrite
from pulsejax._lower.xla import forms, guards
from pulsejax._lower.xla.identities import needs_barrier
from pulsejax._plan.delays import Delays
from pulsejax._trace.batching import highest_in_batch
from pulsejax._trace.run import is_hazardous

_LINEAR = (nodes.Buffer, nodes.Select, nodes.Pick, forms.InLayout, forms.Columns, RingRead, RingWrite)


class Evaluator:
    """`arrays` starts with what the step is given, and gains each tile as it is computed."""

    def __init__(
        self,
        delays: Delays,
        tick: Tick,
        arrays: dict[Key, Any],
        scalars: Mapping[Atom, Any],
        guarded: bool,
        active: Array | None = None,
    ) -> None:
        self.delays, self.tick, self.arrays, self.scalars, self.guarded = delays, tick, arrays, scalars, guarded
        self.active = active
        self._known: dict[int, dict[Atom, Any]] = {}
        self._presence = Presence(delays, tick, is_shared=tick.clock.atom not in scalars)

    def run(self, tiles: Tiles) -> None:
        # The user's function met the host's promotion rules when it was traced. This is bookkeeping around it.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            for key, tile in tiles.items():
                if isinstance(tile.node, ByFill):
                    self.arrays[key] = self._by_fill(tile.node, self[tile.inputs[0]])
                elif isinstance(tile.node, ByBlocks):
                    self.arrays[key] = self._by_blocks(tile.node)
                elif key not in self.arrays:
                    self.arrays[key] = self._computed(key, tile)

    def _computed(self, key: Key, tile: Tile) -> Any:
        inputs = [self[k] for k in tile.inputs]
        if self.active is not None and _is_hazardous(tile.node):
            inputs.append(self.active)
        if isinstance(key, Read) and isinstance(tile.node, nodes.Primitive) and needs_barrier(key.value):
            inputs = [lax.optimization_barrier(x) for x in inputs]
        flags = {}
        if self.guarded and _has_own_derivative(key, tile):
            reads = {k: read for k, read in enumerate(tile.inputs) if _may_be_absent(read)}
            grids = {k: Grid(self._presence.of(read), read.shape) for k, read in reads.items()}
            flags = {k: self[grid] for k, grid in grids.items() if grid.formula != 1}
        node, safe = guards.guarded(tile.node, inputs, flags)
        return forms.compute(node, *result_type(key), safe)

    def _inside(self, body: Body, scalars: Mapping[Atom, Any]) -> tuple[Array, ...]:
        inner = Evaluator(
            self.delays, body.tick, dict(self.arrays), {**self.scalars, **scalars}, self.guarded, self.active
        )
        inner.run(body.tiles)
        return tuple(inner[read] for read in body.results)

    def _by_fill(self, node: ByFill, level: Array) -> tuple[Array, ...]:
        bodies = [functools.partial(self._inside, body, {}) for body in node.bodies]
        return lax.switch(highest_in_batch(jnp.asarray(level)), bodies)

    def _by_blocks(self, node: ByBlocks) -> tuple[Array, ...]:
        (body,), offsets = node.bodies, np.array(node.offsets, np.int32)
        blocks = body.tick.blocks
        assert blocks is not None
        stacked = jax.vmap(lambda offset: self._inside(body, dict.fromkeys(leaves(blocks.offset), offset)))(offsets)
        joined = []
        for read, y in zip(body.results, stacked, strict=True):
            (axis,), size = read.value.axes, read.spans[0].size
            y = lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2)
            whole, overlap = (len(offsets) - 1) * size, (offsets[-2] + blocks.size - offsets[-1]) * size // blocks.size
            parts = lax.slice_in_dim(y, 0, whole, axis=axis), lax.slice_in_dim(y, whole + overlap, None, axis=axis)
            joined.append(lax.concatenate(parts, axis) if overlap else y)
        return tuple(joined)

    def __getitem__(self, key: Key) -> Any:
        if isinstance(key, Grid) and key not in self.arrays:
            self.arrays[key] = self._grid(key)
        return self.arrays[key]

    def _grid(self, grid: Grid) -> Array:
        known = dict(self.scalars) if grid.data else self._known.setdefault(len(grid.shape), dict(self.scalars))
        for u, values in zip(coordinates(grid.shape, "u"), np.indices(grid.shape, np.int32, sparse=True), strict=True):
            known.update(dict.fromkeys(leaves(u), values))
        for variable, read in grid.data:
            known.update(dict.fromkeys(leaves(variable), _as_int32(jnp.asarray(self[read]))))
        formula = unending(grid.formula)  # any T that is left belongs to elements that nothing needs yet
        for atom in atoms(formula) if grid.data else ():
            if atom.kind == "ge" and (sides := as_comparison(atom.args[0])):
                wide, other = evaluate(sides.wide, known), evaluate(-sides.sign * sides.rest, known)
                known[atom] = (wide >= other if sides.sign > 0 else wide <= other).astype(np.int32)
        result = evaluate(formula, known)
        if not isinstance(result, jax.Array):
            result = np.asarray(result).astype(np.int32)
        return result if result.ndim == len(grid.shape) else result.reshape((1,) * len(grid.shape))


def _may_be_absent(key: Key) -> TypeGuard[Read]:
    if not isinstance(key, Read) or key.zeroed or not key.value.timed:
        return False
    return key.value.dtype is not None and jnp.issubdtype(key.value.dtype, jnp.number)


def _has_own_derivative(key: Key, tile: Tile) -> bool:
    """Whether the derivative depends on the inputs' values, and so on what stands in frames that do not exist."""
    is_sum = isinstance(tile.node, nodes.Primitive) and tile.node.name in ("add", "sub")
    if isinstance(key, Read) and (key.value.op.moves or is_integral(key.value.dtype)):
        return False
    return not (is_sum or isinstance(tile.node, _LINEAR))


def _is_hazardous(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Advance) and isinstance(node.accumulator, nodes.Scan):
        return any(map(is_hazardous, node.accumulator.body.eqns))
    return isinstance(node, nodes.Call) and is_hazardous(node.eqn)


def _as_int32(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).max > INT32[1]:
        x = jnp.clip(x, max(INT32[0], jnp.iinfo(x.dtype).min), INT32[1])
    return x.astype(np.int32)
