"""The program: loop nests over views, and the control flow around them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pulsejax._lower.flat.expressions import Expr, nodes
from pulsejax._lower.native.loads import Load, Reduce, loads, view_rewriter
from pulsejax._lower.native.views import Buffer, Shape, View
from pulsejax._trace.graph import Eqn


class Store(NamedTuple):
    view: View
    value: Expr


class Nest:
    """At each point of one shape, compute all the values and then store them. Points run in any order.

    Where a store's address jumps, as a scatter's does, points may collide, and those run in order.
    """

    def __init__(self, stores: Sequence[Store], origin: Eqn | None) -> None:
        self.stores, self.origin = tuple(stores), origin
        self.shape = stores[0].view.shape
        self.nodes = nodes(store.value for store in stores)
        self.reductions = [x for x in self.nodes if isinstance(x, Reduce)]
        self.pointwise = [x.view for x in self.nodes if isinstance(x, Load)]
        reduced = [x.view for x in loads(r.term for r in self.reductions)]
        self.views = [*(store.view for store in stores), *self.pointwise, *reduced]
        positions = [position for view in self.views for position in view.positions()]
        self.indirect = {view.buffer for view in (*reduced, *positions)}
        self.reads = self.indirect | {view.buffer for view in self.pointwise}
        self.writes = {store.view.buffer for store in stores}

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def ordered_axes(self) -> list[int]:
        axes = [axis for axis, n in enumerate(self.shape) if n > 1]
        return [a for a in axes if any(view.jumps(a) or not view.strides[a] for view, _ in self.stores)]

    @property
    def copied(self) -> View | None:
        """What it reads, if it is a plain copy."""
        return self.pointwise[0] if len(self.stores) == len(self.nodes) == len(self.pointwise) == 1 else None

    def with_views(self, change: Callable[[View], View]) -> Nest:
        rewrite = view_rewriter(change)
        return Nest([Store(change(view), rewrite(value)) for view, value in self.stores], self.origin)

    def transposed(self, order: Sequence[int]) -> Nest:
        if list(order) == sorted(order):
            return self
        return self.with_views(lambda view: view.transposed([*order, *range(len(order), len(view.shape))]))

    def reshaped(self, shape: Shape) -> Nest | None:
        if shape == self.shape:
            return self
        changed = {view: new for view in self.views if (new := view.reshaped(shape + view.shape[len(self.shape) :]))}
        return self.with_views(changed.__getitem__) if changed.keys() == set(self.views) else None

    def coalesced(self) -> Nest:
        """With the fewest axes, at least one, in the order of its first store."""
        nest = self if self.ordered_axes else self.transposed(self.stores[0].view.order())
        merged = nest.reshaped(merged_shape(nest.views, range(len(nest.shape))) or (1,))
        assert merged is not None
        return merged


def merged_shape(views: Sequence[View], axes: Sequence[int]) -> Shape:
    """The sizes of `axes`, once neighbours are merged wherever every view allows it."""
    shape: list[int] = []
    outer = None
    for axis in axes:
        if (n := views[0].shape[axis]) != 1:
            if outer is not None and all(view.merges(outer, axis) for view in views):
                n *= shape.pop()
            shape.append(n)
            outer = axis
    return tuple(shape)


@dataclasses.dataclass(eq=False)
class Control:
    """Blocks of steps, and the scalar that steers them."""

    scalar: View
    blocks: Sequence[list[Step]]

    @functools.cached_property
    def reads(self) -> set[Buffer]:
        own = {view.buffer for view in (self.scalar, *self.scalar.positions())}
        return own.union(*(step.reads for block in self.blocks for step in block))

    @functools.cached_property
    def writes(self) -> set[Buffer]:
        return set().union(*(step.writes for block in self.blocks for step in block))

    def with_blocks(self, change: Callable[[list[Step]], list[Step]]) -> Control:
        return dataclasses.replace(self, blocks=[change(block) for block in self.blocks])

    def with_views(self, change: Callable[[View], View]) -> Control:
        blocks = [[step.with_views(change) for step in block] for block in self.blocks]
        return dataclasses.replace(self, scalar=change(self.scalar), blocks=blocks)


@dataclasses.dataclass(eq=False)
class Repeat(Control):
    """Runs its block `count` times, at least once, and counts them in its scalar."""

    count: int


class While(Control):
    """Runs its first block, which sets the scalar. While that is true, it runs the second and starts again."""


class Switch(Control):
    """Runs the block that the scalar names, or the last."""


Step = Nest | Control


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks if isinstance(step, Control) else ():
            yield from walk(block)


def conflict(a: Step, b: Step) -> bool:
    """Whether their order matters."""
    if not (a.writes.isdisjoint(b.reads) and b.writes.isdisjoint(a.reads)):
        return True
    return not a.writes.isdisjoint(b.writes) and not all(buffer.is_assembled for buffer in a.writes & b.writes)
