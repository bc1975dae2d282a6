"""The expressions that read memory."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import numpy as np

from pulsejax._lower.flat.expressions import Apply, Const, Expr, nodes
from pulsejax._lower.native.views import Shape, View


@dataclasses.dataclass(eq=False, slots=True)
class Load(Expr):
    view: View
    panel: int = 0  # if set, the lanes lie in panels this wide, and their stride is a panel's depth
    is_far: bool = False  # whether it is too large to stay in the cache from step to step


@dataclasses.dataclass(eq=False, slots=True)
class Reduce(Expr):
    """`op` over further axes of `shape`, which the views in `term` have after their nest's."""

    op: str
    shape: Shape
    term: Expr


def load(view: View) -> Expr:
    if view.is_known and not any(view.strides) and view.buffer.size:
        assert isinstance(view.buffer.values, np.ndarray)
        return Const(view.dtype, view.buffer.values[view.offset].item())
    return Load(view.dtype, view)


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [x for x in nodes(roots) if isinstance(x, Load)]


def rewriter(change: Callable[[Load | Reduce], Expr]) -> Callable[[Expr], Expr]:
    """A function that changes loads and reductions, and keeps shared nodes shared."""

    @functools.cache
    def rewrite(x: Expr) -> Expr:
        if isinstance(x, Apply):
            return Apply(x.dtype, x.op, tuple(map(rewrite, x.args)))
        return change(x) if isinstance(x, (Load, Reduce)) else x

    return rewrite


def with_views(x: Expr, change: Callable[[View], View]) -> Expr:
    return view_rewriter(change)(x)


def view_rewriter(change: Callable[[View], View]) -> Callable[[Expr], Expr]:
    def leaf(x: Load | Reduce) -> Expr:
        if isinstance(x, Load):
            return Load(x.dtype, change(x.view))
        return Reduce(x.dtype, x.op, x.shape, with_views(x.term, change))

    return rewriter(leaf)
