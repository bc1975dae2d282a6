"""Rewrite a step's tiles into the forms that XLA runs fastest. No pass changes what is computed.

A GPU gains from fewer kernels, so it gets the merged products. Layouts and reductions are chosen for the CPU alone.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._index.coords import coordinates
from pulsejax._lower import linear
from pulsejax._lower.caches import cached_product, in_layout
from pulsejax._lower.linear import Linear, Patches
from pulsejax._lower.reductions import long_pooling, row_sums
from pulsejax._plan.ops import Map
from pulsejax._plan.plan import Step
from pulsejax._plan.state import Access
from pulsejax._plan.values import Need, Read, Tile, Value

_PANEL = 64  # columns that the matrix kernel holds in registers
_PANEL_ROWS = range(2, 65)  # with fewer there is nothing to reuse; with more, the kernel's own packing pays off
_SMALLEST_PANELLED = 2**15  # elements of a matrix
_MOST_SEPARATE_PANELS = 4  # a stack is one call, but needs a copy of the rows for each panel
_MOST_COPIED = 2**28  # elements put in panels: a very large model is not held twice
_LARGEST_MERGED = 2**16
_LARGEST_PATCHES = 2**23
_MOST_SHIFTS = 64


class Product(NamedTuple):
    """The key of a matrix product that one or more tiles are cut from."""

    tiles: frozenset[Read]
    rows: int
    depth: int
    columns: int


class Tuner:
    """`bulk` says that steps will have many rows, so that weights are best left in plain matrices."""

    def __init__(self, platform: str, bulk: bool) -> None:
        self._on_cpu, self._on_gpu = platform == "cpu", platform in ("gpu", "cuda")
        self._bulk = bulk or self._on_gpu
        self._numbers = itertools.count(2**30)  # after every value of the plan
        self._matrices: dict[Hashable, list[Read]] = {}  # steps of every width share the first one's layouts
        self.has_panels = False
        self._spare = _MOST_COPIED
        self.layouts: dict[Value, tuple[int, ...]] = {}  # the order of axes in which a cache is best kept

    def tune(self, step: Step) -> Step:
        if not (self._on_cpu or self._on_gpu):
            return step
        siblings: dict[Hashable, dict[Read, Linear]] = {}
        changed: dict[Any, dict[Any, Tile]] = {}
        for key, tile in step.tiles.items():
            if (
                not isinstance(key, Read)
                or not (key.value.data and tile.inputs)
                or key.zeroed
                or isinstance(tile.compute, Access)
            ):
                continue
            if (product := linear.recognise(key, tile)) and product.shape[0] * product.shape[1] <= _LARGEST_PATCHES:
                # Merging saves a call, which only matters while the call is short.
                alone = product.shape[1] * product.shape[2] > _LARGEST_MERGED
                group = key if alone else (product.source, product.same_rows, product.precision)
                siblings.setdefault(group, {})[key] = product
            elif (parts := linear.depthwise(key, tile)) and parts[0].count <= _MOST_SHIFTS:
                changed[key] = {key: self._shifted_sums(*parts)}
            elif self._on_gpu:
                continue
            elif faster := row_sums(key, step.frame) or long_pooling(key, tile):
                changed[key] = {key: faster}
            elif scores := cached_product(key, step):
                changed[key] = {key: scores.tile}
                self.layouts.setdefault(scores.cache, scores.order)
        for products in siblings.values():
            changed |= {key: {} for key in products} | {next(iter(products)): self._merged(products)}
        tiles: dict[Any, Tile] = {}
        for key, tile in step.tiles.items():
            tiles |= changed.get(key, {key: in_layout(key, tile, self.layouts)})
        return step._replace(tiles=tiles)

    def _constant(self, fn: Callable[..., Any], reads: Sequence[Read], shape: tuple[int, ...]) -> Read:
        op = Map(lambda _, *weights: fn(*weights), [Need(x, coordinates(x.shape, "r")) for x, _, _ in reads])
        return Read(Value(op, shape, np.dtype(np.float32), next(self._numbers), None, timed=False, data=False))

    def _merged(self, products: dict[Read, Linear]) -> dict[Any, Tile]:
        parts = list(products.values())
        (rows, depth, _), edges = parts[0].shape, [0, *itertools.accumulate(part.shape[2] for part in parts)]
        name = tuple((part.weight, part.same_matrix) for part in parts)
        if name not in self._matrices:
            self._matrices[name] = self._laid_out(parts, rows, depth, edges[-1])
        shared: Any = Product(frozenset(products), rows, depth, edges[-1])
        inputs = [parts[0].source, *self._matrices[name]]
        multiply = _weights_first if _is_transposed(parts) and inputs[1] == parts[0].weight else _multiply
        tiles: dict[Any, Tile] = {
            shared: Tile(inputs, lambda x, *ws: multiply(parts[0].rows(x), ws, parts[0].precision))
        }
        for key, part, start, stop in zip(products, parts, edges, edges[1:], strict=False):
            tiles[key] = Tile([shared], functools.partial(_columns, part.finish, start, stop))
        return tiles

    def _laid_out(self, parts: Sequence[Linear], rows: int, depth: int, columns: int) -> list[Read]:
        """The weights side by side: one matrix, a few panels of its columns, or a stack of many."""
        weights, count = [part.weight for part in parts], columns // _PANEL

        def joined(*arrays: Any) -> Any:
            return jnp.concatenate([part.matrix(w) for part, w in zip(parts, arrays, strict=True)], 1)

        large = depth * columns >= _SMALLEST_PANELLED and count > 1 and columns % _PANEL == 0
        if self._bulk or not large or rows not in _PANEL_ROWS or self._spare < 0:
            as_it_is = (len(parts), weights[0].value.shape, parts[0].same_matrix) == (1, (depth, columns), (0,))
            as_it_is |= self._spare < 0 and _is_transposed(parts)
            return weights if as_it_is else [self._constant(joined, weights, (depth, columns))]
        self._spare -= depth * columns
        self.has_panels = True
        if count > _MOST_SEPARATE_PANELS:
            stacked = lambda *arrays: joined(*arrays).reshape(depth, count, _PANEL).swapaxes(0, 1)
            return [self._constant(stacked, weights, (count, depth, _PANEL))]
        panel = lambda k, *arrays: joined(*arrays)[:, k * _PANEL : (k + 1) * _PANEL]
        return [self._constant(functools.partial(panel, k), weights, (depth, _PANEL)) for k in range(count)]

    def _shifted_sums(self, patches: Patches, source: Read, kernel: Read) -> Tile:
        channels = patches.result[-1]
        name = kernel, patches.spec.dimension_numbers.rhs_spec, *patches.taps
        if name not in self._matrices:
            self._matrices[name] = [self._constant(patches.matrix, [kernel], (patches.count, channels))]

        def compute(x: Any, w: Any) -> Any:
            shifted = (jnp.repeat(part, channels // part.shape[-1], -1) for part in patches.slices(x))
            return patches.finish(functools.reduce(jnp.add, (part * w[tap] for tap, part in enumerate(shifted))))

        return Tile([source, *self._matrices[name]], compute)


def _is_transposed(parts: Sequence[Linear]) -> bool:
    return len(parts) == 1 and parts[0].same_matrix == (1,) and len(parts[0].weight.value.shape) == 2


def _weights_first(x: Any, ws: Sequence[Any], precision: Any) -> Any:
    """The barriers stop XLA from folding the transposes back, and then transposing the weights at every step."""
    return lax.optimization_barrier(jnp.matmul(ws[0], lax.optimization_barrier(x.T), precision=precision)).T


def _columns(finish: Callable[[Any], Any], start: int, stop: int, y: Any) -> Any:
    return finish(y[:, start:stop])


def _multiply(x: Any, ws: Sequence[Any], precision: Any) -> Any:
    w, matmul = ws[0], functools.partial(jnp.matmul, precision=precision)
    if w.ndim == 2:
        return jnp.concatenate([matmul(x, panel) for panel in ws], 1)
    if len(x) >= _PANEL_ROWS.stop:
        return matmul(x, w.swapaxes(0, 1).reshape(x.shape[1], -1))
    return matmul(jnp.broadcast_to(x, (len(w), *x.shape)), w).swapaxes(0, 1).reshape(len(x), -1)
