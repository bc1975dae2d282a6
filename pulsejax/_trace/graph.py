"""The one graph type. Its sizes are integers after a single trace, and expressions in T once traces are merged."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from pulsejax._errors import Line
from pulsejax._index.coords import Shape
from pulsejax._index.expr import Expr
from pulsejax._trace.source import Source


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """An input, the result number `slot` of `eqn`, or a `constant`: an array, or a Pattern if it varies with T."""

    shape: Shape
    dtype: Any
    eqn: Eqn | None = None
    slot: int = 0
    constant: Any = None


@dataclasses.dataclass(eq=False, slots=True)
class Eqn:
    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Var]
    source: Source
    # JAX's own equation, by the length that it was traced at. A call with a custom derivative has several, since
    # only they hold the derivative: one for each length in `fitted`, and the witnesses that `Match.record` adds.
    originals: dict[int, Any]
    outputs: list[Var] = dataclasses.field(default_factory=list)
    varies: bool = False  # whether any size, parameter or inner graph depends on T
    fitted: tuple[int, ...] = ()  # the lengths in `originals` that were merged into this equation
    recent: tuple[int, ...] = ()  # those that later witnesses push out, oldest first

    @property
    def has_custom_derivative(self) -> bool:
        return self.name in ("custom_jvp_call", "custom_vjp_call")

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def line(self) -> Line | None:
        return self.source.line

    @property
    def original(self) -> JaxprEqn:
        return next(iter(self.originals.values()))


@dataclasses.dataclass(eq=False, slots=True)
class Graph:
    inputs: list[Var]
    eqns: list[Eqn]
    outputs: list[Var]
    varies: bool = False
    out_tree: Any = None

    def walk(self) -> Iterator[Eqn]:
        """Every equation, those of inner graphs included."""
        for eqn in self.eqns:
            yield eqn
            for inner in param_leaves(tuple(eqn.params.values()), Graph):
                yield from inner.walk()

    def constants(self) -> Iterator[Var]:
        used = [*self.outputs, *(v for eqn in self.walk() for v in eqn.inputs)]
        return (v for v in used if v.constant is not None)


def live(eqns: list[Eqn], outputs: list[Var]) -> list[Eqn]:
    needed = {v.eqn for v in outputs}
    for eqn in reversed(eqns):
        if eqn in needed:
            needed.update(v.eqn for v in eqn.inputs)
    return [eqn for eqn in eqns if eqn in needed]


def subgraph(inputs: Sequence[Var], eqns: list[Eqn], outputs: Sequence[Var]) -> Graph:
    """What it takes of `eqns` to get from `inputs` to `outputs`."""
    given = set(inputs)
    return Graph(list(inputs), live([e for e in eqns if not given.issuperset(e.outputs)], list(outputs)), list(outputs))


def follows_from(inputs: Sequence[Var], eqns: Sequence[Eqn]) -> list[Eqn]:
    """The equations that need nothing but `inputs`, constants and each other."""
    known, found = set(inputs), []
    for eqn in eqns:
        if all(v in known or v.constant is not None for v in eqn.inputs):
            known.update(eqn.outputs)
            found.append(eqn)
    return found


def like(template: tuple | list, items: list[Any]) -> Any:
    """`items` in the kind of sequence that `template` is."""
    return type(template)(*items) if hasattr(template, "_fields") else type(template)(items)


def map_param(param: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(param, (tuple, list)):
        return like(param, [map_param(item, change) for item in param])
    return change(param)


def param_leaves(param: Any, kind: Any = (Expr, Graph)) -> Iterator[Any]:
    if isinstance(param, (tuple, list)):
        for item in param:
            yield from param_leaves(item, kind)
    elif isinstance(param, kind):
        yield param


def param_varies(param: Any) -> bool:
    return any(isinstance(leaf, Expr) or leaf.varies for leaf in param_leaves(param))


def same_param(a: Any, b: Any) -> bool:
    """Equality of parameters, but for thunks, which each trace makes anew. NaN equals NaN, and -0.0 is not 0.0."""
    if a is b or callable(a) or hasattr(a, "call_wrapped"):
        return True
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(map(same_param, a, b))
    if isinstance(a, (float, complex, np.generic, np.ndarray)):
        a, b = np.asarray(a), np.asarray(b)
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    equal = a == b
    return bool(equal.all() if hasattr(equal, "all") else equal)
