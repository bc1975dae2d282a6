"""Rewrite steps into the forms that XLA runs fastest. No rewrite changes what is computed.

`decide` looks at one ordinary step and chooses a form for each value. `rewrite` applies those to a step of any width.
A GPU gains from fewer kernels, so it gets the merged products. Layouts and reductions are chosen for the CPU alone.
Long filters save arithmetic itself, so the native engine gets those too.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from pulsejax._ir import nodes
from pulsejax._ir.monoids import REDUCTIONS, Monoid
from pulsejax._ir.ops import Map, Sliding
from pulsejax._ir.steps import Key, Read, Temporary, Tile, Tiles, Written
from pulsejax._ir.values import Value, all_of
from pulsejax._lower.xla import filters, forms
from pulsejax._lower.xla.forms import PANEL, PANEL_ROWS, Layout
from pulsejax._lower.xla.linear import Dense, Linear, Patches, recognise

_SMALLEST_PANELLED = 2**15  # elements of a matrix
_MOST_SEPARATE_PANELS = 4  # a stack is one call, but needs a copy of the rows for each panel
_MOST_COPIED = 2**28  # elements put in panels: a very large model is not held twice
_LARGEST_MERGED = 2**16
LARGEST_PATCHES = 2**23
_MOST_SHIFTS = 64
_SHORTEST_DOUBLED = 16
_SORTED_BY_TOP_K = ("bfloat16", "float16", "int32")


class Share(NamedTuple):
    """A value's columns, from `start` on, of a product of `columns` with the `weights`."""

    linear: Linear
    start: int
    columns: int
    layout: Layout
    weights: tuple[Read, ...]


class Form(NamedTuple):
    """Another node for a value's own. With `weights`, those replace its last input."""

    node: nodes.Node
    weights: tuple[Read, ...] = ()


@dataclasses.dataclass(frozen=True)
class Tuning:
    shares: Mapping[Value, Share] = dataclasses.field(default_factory=dict)
    forms: Mapping[Value, Form] = dataclasses.field(default_factory=dict)
    layouts: Mapping[Value, nodes.Axes] = dataclasses.field(default_factory=dict)  # the order of a cache's axes

    @property
    def has_panels(self) -> bool:
        return any(share.layout in (Layout.PANELS, Layout.STACK) for share in self.shares.values())

    def constants_of(self, value: Value) -> list[Value]:
        """The constants that a value's tiles read, at any width."""
        if value in self.shares:
            return [read.value for read in self.shares[value].weights]
        if value in self.forms and (weights := self.forms[value].weights):
            return [read.value for read in weights]
        return [x for x in value.operands if not x.timed]


def decide(tiles: Tiles, platform: str, bulk: bool, changing: Set[Value]) -> Tuning:
    """`bulk` says that steps will have many rows, so that weights are best left in plain matrices.

    The constants that are `changing` cannot be laid out beforehand.
    """
    on_cpu, on_gpu = platform == "cpu", platform in ("gpu", "cuda")
    numbers = itertools.count(2**30)  # after every value of the plan
    siblings: dict[Hashable, dict[Read, Linear]] = {}
    chosen = _long_filters(tiles, numbers) if on_cpu or on_gpu or platform == "native" else {}
    layouts: dict[Value, nodes.Axes] = {}
    seen = set(chosen)
    for key, tile in tiles.items() if on_cpu or on_gpu else ():
        if not (isinstance(key, Read) and key.value.data and _is_own(tile)) or key.value in seen:
            continue
        seen.add(key.value)
        linear = recognise(key, tile) if changing.isdisjoint(key.value.operands) else None
        if isinstance(linear, Patches) and linear.spec.feature_group_count > 1:
            if linear.depth == linear.count <= _MOST_SHIFTS:
                matrix = _constant(forms.Weights((linear,), Layout.MATRIX), key.value.operands[1:], numbers)
                chosen[key.value] = Form(forms.ShiftedSums(linear), (matrix,))
        elif linear is not None and _rows(key, linear) * linear.depth <= LARGEST_PATCHES:
            # Merging saves a call, which only matters while the call is short.
            is_alone = linear.depth * linear.columns > _LARGEST_MERGED
            group = key if is_alone else (tile.inputs[linear.source], linear.same_rows, linear.precision)
            siblings.setdefault(group, {})[key] = linear
        elif on_cpu and (node := _row_sums(key, tile) or _doubling(key) or _top_one(key, tile)):
            chosen[key.value] = Form(node)
        elif on_cpu and (product := _cached_product(tile, tiles)):
            chosen[key.value] = Form(product)
            layouts.setdefault(key.value.operands[product.cache], product.orders[1])
    return Tuning(_shares(list(siblings.values()), bulk or on_gpu, numbers), chosen, layouts)


def rewrite(tiles: Tiles, tuning: Tuning) -> dict[Key, Tile]:
    found: dict[Key, Tile] = {}
    products: dict[Hashable, Temporary] = {}
    for key, tile in tiles.items():
        value = key.kept.value if isinstance(key, Written) else key.value if isinstance(key, Read) else None
        if value is None:
            pass
        elif isinstance(tile.node, nodes.Buffer) and value in tuning.layouts:
            tile = Tile(forms.InLayout(tile.node, tuning.layouts[value]), tile.inputs)
        elif isinstance(key, Read) and _is_own(tile) and (share := tuning.shares.get(value)):
            source = tile.inputs[share.linear.source]
            if (name := (source, share.linear.same_rows, share.weights)) not in products:
                products[name] = Temporary((_rows(key, share.linear), share.columns))
                found[products[name]] = Tile(forms.Product(share.linear, share.layout), (source, *share.weights))
            tile = Tile(forms.Columns(share.linear, share.start), (products[name],))
        elif _is_own(tile) and (form := tuning.forms.get(value)):
            tile = Tile(form.node, (*tile.inputs[:-1], *form.weights) if form.weights else tile.inputs)
        found[key] = tile
    return found


def _is_own(tile: Tile) -> bool:
    """Whether it is a value's own arithmetic, not a recall or a masking of it."""
    return isinstance(tile.node, (nodes.Contract, nodes.Convolution, nodes.Fold, nodes.OverKeys, nodes.Primitive))


def _rows(key: Read, linear: Linear) -> int:
    return math.prod(key.shape) // linear.columns


def _constant(node: forms.Weights, weights: Sequence[Value], numbers: Iterator[int]) -> Read:
    depth, columns = node.parts[0].depth, sum(part.columns for part in node.parts)
    shapes = {Layout.PANELS: (depth, PANEL), Layout.STACK: (columns // PANEL, depth, PANEL)}
    op, shape = Map(tuple(map(all_of, weights)), node), shapes.get(node.layout, (depth, columns))
    return Read(Value(op, shape, np.dtype(np.float32), next(numbers), None, timed=False, data=False))


def _long_filters(tiles: Tiles, numbers: Iterator[int]) -> dict[Value, Form]:
    chosen = {}
    for key, tile in tiles.items():
        if isinstance(key, Read) and key.value.data and (found := filters.recognise(key, tile)):
            kernel = key.value.operands[1]
            op, shape = Map((all_of(kernel),), filters.KernelSpectra(found)), filters.spectra_shape(found, kernel)
            spectra = Value(op, shape, kernel.dtype, next(numbers), None, timed=False, data=False)
            chosen[key.value] = Form(filters.Partitioned(found), (Read(kernel), Read(spectra)))
    return chosen


def _shares(groups: Sequence[Mapping[Read, Linear]], bulk: bool, numbers: Iterator[int]) -> dict[Value, Share]:
    shares, spare = {}, _MOST_COPIED
    stored: dict[Hashable, tuple[Layout, tuple[Read, ...]]] = {}  # layers may share their weights
    for group in groups:
        parts, (first, *_) = tuple(group.values()), group
        weights = tuple(key.value.operands[1 - part.source] for key, part in group.items())
        depth, columns = parts[0].depth, sum(part.columns for part in parts)
        if (parts, weights) not in stored:
            is_large = depth * columns >= _SMALLEST_PANELLED and columns > PANEL and columns % PANEL == 0
            if is_large and not bulk and _rows(first, parts[0]) in PANEL_ROWS and spare >= 0:
                spare -= depth * columns
                layout = Layout.STACK if columns > _MOST_SEPARATE_PANELS * PANEL else Layout.PANELS
                panels = range(columns // PANEL if layout is Layout.PANELS else 1)
                reads = tuple(_constant(forms.Weights(parts, layout, k), weights, numbers) for k in panels)
            elif (given := _layout_as_given(parts, weights)) is Layout.MATRIX or (given and spare < 0):
                layout, reads = given, (Read(weights[0]),)
            else:
                layout, reads = Layout.MATRIX, (_constant(forms.Weights(parts, Layout.MATRIX), weights, numbers),)
            stored[parts, weights] = layout, reads
        starts = itertools.accumulate((part.columns for part in parts), initial=0)
        for (key, part), start in zip(group.items(), starts, strict=False):
            shares[key.value] = Share(part, start, columns, *stored[parts, weights])
    return shares


def _layout_as_given(parts: Sequence[Linear], weights: Sequence[Value]) -> Layout | None:
    if len(parts) > 1 or not isinstance(parts[0], Dense) or len(weights[0].shape) != 2:
        return None
    return {(0,): Layout.MATRIX, (1,): Layout.TRANSPOSED}.get(parts[0].summed[1])  # type: ignore[arg-type]


def _row_sums(key: Read, tile: Tile) -> forms.RowSums | None:
    node = tile.node
    if not isinstance(node, (nodes.Fold, nodes.OverKeys)) or key.value.dtype != np.float32:
        return None
    inner = node.inner if isinstance(node, nodes.OverKeys) else node
    return forms.RowSums(node) if inner == nodes.Fold(Monoid.SUM, (len(key.shape),)) else None


def _doubling(key: Read) -> forms.Doubling | None:
    op, value = key.value.op, key.value
    if not (isinstance(op, Sliding) and isinstance(op.node, nodes.Primitive) and value.dtype == np.float32):
        return None
    axis = value.axes[0] if value.axes else 0
    monoid, taps = REDUCTIONS.get(op.node.name.replace("_window", "")), op.taps.get(axis)
    others = [op.taps.get(a) for a in range(len(value.shape)) if a != axis]
    if monoid is None or taps is None or any(t is None or t[1:] != (1, 1, 1) for t in others):
        return None
    is_worthwhile = taps.count >= _SHORTEST_DOUBLED and taps.dilation == 1 and taps.stride <= 2
    return forms.Doubling(monoid, axis, taps.count, taps.stride) if is_worthwhile else None


def _top_one(key: Read, tile: Tile) -> forms.TopOne | None:
    node = tile.node
    if not (isinstance(node, nodes.Primitive) and node.name == "top_k" and node.eqn and node.eqn.params["k"] == 1):
        return None
    return forms.TopOne(node.eqn.params["axis"]) if key.value.operands[0].dtype.name in _SORTED_BY_TOP_K else None


def _cached_product(tile: Tile, tiles: Tiles) -> forms.CachedProduct | None:
    """Cached keys and values are kept in the layout that their product reads, so that no step transposes them."""
    node = tile.node
    product = node.inner if isinstance(node, nodes.OverKeys) else node
    if not (isinstance(node, (nodes.Contract, nodes.OverKeys)) and isinstance(product, nodes.Contract)):
        return None
    reads = [k for k in tile.inputs if isinstance(k, Read)][:2]
    cached = [k for k, read in enumerate(reads) if read in tiles and isinstance(tiles[read].node, nodes.Buffer)]
    if not cached:
        return None
    cache = max(cached, key=lambda k: math.prod(reads[k].shape))
    other, summed, batch = 1 - cache, product.contracted, product.batch
    free = [[a for a in range(len(reads[k].shape)) if a not in (*summed[k], *batch[k])] for k in (0, 1)]
    orders = (*batch[other], *free[other], *summed[other]), (*batch[cache], *summed[cache], *free[cache])
    return forms.CachedProduct(node, cache, orders)
