"""Tensors, the nodes that make them, and the operators that only move elements.

Runtimes have few kernels for narrow types, so each dtype is carried in a wider one that holds it exactly. A node
costs about a microsecond whatever it does, so nodes leave out the axes of size 1, and most reshapes then cancel.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pulsejax._lower.flat.expressions import FLOAT32, HALVES, INT32, Expr
from pulsejax._lower.flat.graphs import ArrayType, Shape, Unsupported

INT64 = np.dtype("int64")
ANY_SIZE = -1
_numbers = itertools.count()


def carrier(dtype: np.dtype) -> np.dtype:
    if dtype == np.uint64:
        raise Unsupported("uint64")
    if dtype.kind in "iu":
        return INT32 if np.can_cast(dtype, INT32) else INT64
    return FLOAT32 if dtype in HALVES else dtype


@dataclasses.dataclass(eq=False, slots=True)
class Tensor(Expr):
    shape: Shape
    stored: np.dtype  # its type in the file
    name: str = dataclasses.field(default_factory=lambda: f"#{next(_numbers)}")
    node: Node | None = None
    values: np.ndarray | None = None  # a constant's. Without a node they are in the file.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def before(self, op: str) -> Tensor:
        """What `op` made it from, if it was made so. Otherwise itself."""
        source = self.node.inputs[0] if self.node and self.node.op == op else None
        return source.as_type(self.dtype) if source else self

    def as_type(self, dtype: np.dtype) -> Tensor:
        """The same stored numbers, standing for another dtype."""
        return dataclasses.replace(self, dtype=dtype)


class Node(NamedTuple):
    op: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attributes: dict[str, Any]


@dataclasses.dataclass
class Block:
    """A graph, or the body of a branch or a loop. It sees the tensors of the blocks around it."""

    inputs: list[Tensor]
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Tensor] = dataclasses.field(default_factory=list)


def blank(dtype: np.dtype, shape: Sequence[int]) -> Tensor:
    return Tensor(dtype, tuple(shape), carrier(dtype))


def long_axes(shape: Sequence[int], *others: int) -> list[int]:
    return [axis for axis, n in enumerate(shape) if n != 1 or axis in others]


class Builder:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        # If this is a list, a rule may assume that some tensors are finite, and adds them to it.
        self.assumed_finite: list[Tensor] | None = None

    @contextlib.contextmanager
    def block(self, inputs: Sequence[Tensor] = ()) -> Iterator[Block]:
        outer, block = (self._nodes, self.assumed_finite), Block(list(inputs))
        self._nodes, self.assumed_finite = block.nodes, None
        yield block
        self._nodes, self.assumed_finite = outer

    def node(self, op: str, inputs: Sequence[Any], outputs: Sequence[Tensor], **attributes: Any) -> list[Tensor]:
        """An input that is no tensor is a list of integers, or None if it is left out."""
        given = [x if x is None or isinstance(x, Tensor) else self.constant(np.array(x, INT64)) for x in inputs]
        self._nodes.append(node := Node(op, given, list(outputs), attributes))
        for x in outputs:
            x.node = node
        return node.outputs

    def op(self, op: str, inputs: Sequence[Any], shape: Sequence[int], dtype: Any = None, **attributes: Any) -> Tensor:
        """With one result, by default of the first input's dtype."""
        result = blank(inputs[0].dtype if dtype is None else np.dtype(dtype), shape)
        return self.node(op, inputs, [result], **attributes)[0]

    def cast(self, x: Tensor, dtype: np.dtype, stored: np.dtype) -> Tensor:
        if x.stored == stored:
            return x.as_type(dtype)
        return self.node("Cast", [x], [Tensor(dtype, x.shape, stored)], to=stored)[0]

    def constant(self, values: np.ndarray) -> Tensor:
        """An array that only repeats along an axis is not written out along it."""
        result = blank(values.dtype, values.shape)
        distinct = values[(*(slice(None if stride else 1) for stride in values.strides), ...)]
        if distinct.shape != values.shape:
            self.node("Expand", [self.constant(distinct), values.shape], [result])
        result.values = values
        return result

    def full(self, like: ArrayType | Tensor, value: float) -> Tensor:
        return self.constant(np.broadcast_to(np.array(value).astype(like.dtype), like.shape))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.shape == tuple(shape):
            return x
        if x.values is not None:
            return self.constant(x.values.reshape(shape)).as_type(x.dtype)
        x = x.before("Reshape")
        return x if x.shape == tuple(shape) else self.op("Reshape", [x, shape], shape)

    def only(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Without its other axes, which have size 1."""
        return self.reshape(x, [x.shape[axis] for axis in axes])

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape, moved = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] != 1]
        if x.values is not None:
            return self.constant(x.values.transpose(order)).as_type(x.dtype)
        if moved == sorted(moved):
            return self.reshape(x, shape)
        x, perm = self.only(x, sorted(moved)), [sorted(moved).index(axis) for axis in moved]
        if x.node and x.node.op == "Transpose":
            y = self.transpose(x.before("Transpose"), [x.node.attributes["perm"][axis] for axis in perm])
        else:
            y = self.op("Transpose", [x], [x.shape[axis] for axis in perm], perm=perm)
        return self.reshape(y, shape)

    def move(self, x: Tensor, axis: int, place: int) -> Tensor:
        order = list(range(len(x.shape)))
        order.insert(place % len(order), order.pop(axis))
        return self.transpose(x, order)

    def broadcast(self, x: Tensor, shape: Sequence[int], places: Sequence[int] | None = None) -> Tensor:
        """`places` says where each axis goes. Pointwise work looks past the Expand, which is then dropped."""
        if x.shape == tuple(shape) and places is None:
            return x
        x = x.before("Expand")
        places = range(len(shape) - len(x.shape), len(shape)) if places is None else places
        sizes = dict(zip(sorted(places), (x.shape[axis] for axis in np.argsort(places)), strict=True))
        x = self.reshape(self.transpose(x, np.argsort(places).tolist()), [sizes.get(a, 1) for a in range(len(shape))])
        return x if x.shape == tuple(shape) else self.op("Expand", [x, shape], shape)

    def slice(self, x: Tensor, ranges: dict[int, range]) -> Tensor:
        """`ranges` by axis."""
        ranges = {axis: r for axis, r in ranges.items() if r != range(x.shape[axis])}
        if not ranges:
            return x
        shape = [len(ranges[axis]) if axis in ranges else n for axis, n in enumerate(x.shape)]
        kept = long_axes(x.shape, *ranges)
        bounds = [(r.start, r.stop if r.stop >= 0 else -(2**62), kept.index(a), r.step) for a, r in ranges.items()]
        y = self.op("Slice", [self.only(x, kept), *zip(*bounds, strict=True)], [shape[axis] for axis in kept])
        return self.reshape(y, shape)

    def at(self, x: Tensor, axis: int, index: int) -> Tensor:
        return self.reshape(self.slice(x, {axis: range(index, index + 1)}), x.shape[:axis] + x.shape[axis + 1 :])

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        if len(sizes) == 1:
            return [x]
        kept, shapes = long_axes(x.shape, axis), [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in sizes]
        parts = [blank(x.dtype, [shape[a] for a in kept]) for shape in shapes]
        return list(
            map(self.reshape, self.node("Split", [self.only(x, kept), sizes], parts, axis=kept.index(axis)), shapes)
        )

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        parts, shape = [x for x in parts if x.shape[axis]], list(parts[0].shape)
        shape[axis] = sum(x.shape[axis] for x in parts)
        if len(parts) == 1:
            return parts[0]
        kept = long_axes(shape, axis)
        y = self.op("Concat", [self.only(x, kept) for x in parts], [shape[a] for a in kept], axis=kept.index(axis))
        return self.reshape(y, shape)

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        return self.op("Gather", [x, index], (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]), axis=axis)

    def pad(self, x: Tensor, fill: Tensor, config: Sequence[tuple[int, int, int]]) -> Tensor:
        """As lax.pad: for each axis, the elements before, after and between. Negative ones crop."""
        if not x.size:
            return self.broadcast(
                fill, [n + max(n - 1, 0) * c[2] + c[0] + c[1] for n, c in zip(x.shape, config, strict=True)]
            )
        edges = []
        for axis, (before, after, between) in enumerate(config):
            if between:
                first, rest = x.shape[: axis + 1], x.shape[axis + 1 :]
                gaps = [(0, between if a == axis + 1 else 0) for a in range(len(x.shape) + 1)]
                spaced = self._padded(self.reshape(x, (*first, 1, *rest)), fill, gaps)
                x = self.reshape(spaced, (*first[:-1], first[-1] * (between + 1), *rest))
            edges.append((before, after - between))
        x = self._padded(x, fill, [(max(before, 0), max(after, 0)) for before, after in edges])
        kept = [range(max(-before, 0), n - max(-after, 0)) for n, (before, after) in zip(x.shape, edges, strict=True)]
        return self.slice(x, dict(enumerate(kept)))

    def _padded(self, x: Tensor, fill: Tensor, edges: Sequence[tuple[int, int]]) -> Tensor:
        shape = tuple(n + sum(edge) for n, edge in zip(x.shape, edges, strict=True))
        if shape == x.shape:
            return x
        kept = long_axes(shape)
        y = self.op("Pad", [self.only(x, kept), np.transpose(edges)[:, kept].ravel(), fill], [shape[a] for a in kept])
        return self.reshape(y, shape)
