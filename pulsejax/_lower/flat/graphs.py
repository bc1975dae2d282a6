"""Flat graphs: their types, and what a back end needs to read them by a table of rules."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from pulsejax import _compat
from pulsejax._errors import PulsifyError, Reason
from pulsejax._lower.flat.expressions import BFLOAT16, FLOAT32, HALVES, is_float
from pulsejax._trace.flatten import flatten
from pulsejax._trace.graph import Eqn, Graph, Var

Shape = tuple[int, ...]
Rule = TypeVar("Rule", bound=Callable[..., Any])

MONOIDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}
UNCHANGING = """copy device_put layout_constraint name nonbatchable nontraceable optimization_barrier reshard
    sharding_constraint stage stop_gradient with_memory_space_constraint xla_metadata_value"""


class ArrayType(NamedTuple):
    shape: Shape
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def types_of(tree: Any) -> list[ArrayType]:
    return [ArrayType(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def graph_of(fn: Callable[..., Sequence[Any]], types: Sequence[Any]) -> Graph:
    jaxpr, captured, _ = _compat.trace(fn, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types])
    return flatten(jaxpr, 0, captured)


class Unsupported(PulsifyError):
    """A back end cannot run this. XLA can. The message is the native engine's, and an export words its own."""

    def __init__(self, what: str, eqn: Eqn | None = None) -> None:
        self.what, self.eqn = what, eqn
        advice = 'Use engine="auto" or engine="xla".'
        super().__init__(f"the native engine does not run {what}.", Reason.NO_RULE, [eqn.line] if eqn else [], advice)


@contextlib.contextmanager
def blaming(function: Graph) -> Iterator[None]:
    """A step's equations are made by pulsejax, so the line is that of the user's first one like it."""

    def likeness(eqn: Eqn, other: Eqn) -> tuple[bool, bool]:
        return eqn.name == other.name, [v.dtype for v in eqn.outputs] == [v.dtype for v in other.outputs]

    try:
        yield
    except Unsupported as error:
        if (other := error.eqn) is None:
            raise
        alike = [eqn for eqn in function.walk() if any(likeness(eqn, other))]
        raise Unsupported(error.what, max(alike, key=lambda eqn: likeness(eqn, other), default=None)) from None


def rule(table: dict[str, Any], names: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        table.update(dict.fromkeys(names.split(), fn))
        return fn

    return register


def is_supported(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype == BFLOAT16 or (dtype.kind in "biufc" and dtype.isbuiltin == 1))


def check_supported(*dtypes: Any) -> None:
    for dtype in dtypes:
        if not is_supported(dtype):
            raise Unsupported(f"arrays of {dtype}")


def part_count(dtype: np.dtype) -> int:
    return 2 if dtype.kind == "c" else 1


def part_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def shape_of(x: Var) -> tuple[int, ...]:
    return tuple(n for n in x.shape if isinstance(n, int))


def sum_dtype(eqn: Eqn) -> np.dtype:
    """What a product adds up in: the widest of its floats, with at least 32 bits, or else of its integers."""
    dtypes = [part_dtype(x.dtype) for x in (*eqn.outputs, *eqn.inputs)]
    widest = max(dtypes, key=lambda dtype: (is_float(dtype), dtype.itemsize))
    return FLOAT32 if widest in HALVES else widest
