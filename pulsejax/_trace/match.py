"""Whether a merged graph, at one length, is the program that JAX traces at that length."""

import dataclasses
import math
import threading
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from pulsejax._index.coords import at_length
from pulsejax._index.describe import Pattern
from pulsejax._index.expr import Expr
from pulsejax._trace.graph import Eqn, Graph, Var, same_param

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "slice", "tile", "copy", "stack")
_RECENT_WITNESSES = 4
_recording = threading.Lock()


def same_array(a: np.ndarray | jax.Array, b: np.ndarray | jax.Array) -> bool:
    if a is b:
        return True
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer) or (a.dtype, a.size) != (b.dtype, b.size):
        return False
    if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            a, b = jax.random.key_data(a), jax.random.key_data(b)
    a, b = np.asarray(a), np.asarray(b)
    return a.__array_interface__ == b.__array_interface__ or a.tobytes() == b.tobytes()


@dataclasses.dataclass(frozen=True)
class Match:
    """That a merged graph is the program at `length`.

    Custom derivatives are not compared, because JAX traces them only on demand. So `witnesses` gives JAX's equation
    at this length for each call that has one, and whoever differentiates can check it then.
    """

    length: int
    witnesses: dict[Eqn, JaxprEqn]

    def record(self, lasting: bool = False) -> None:
        """Add the witnesses to their equations' `originals`. Of those that are not `lasting`, the latest few stay."""
        with _recording:
            for eqn, witness in self.witnesses.items():
                if self.length in eqn.originals and self.length not in eqn.recent:
                    continue
                recent = [n for n in eqn.recent if n != self.length]
                if not lasting:
                    recent.append(self.length)
                dropped, eqn.recent = recent[:-_RECENT_WITNESSES], tuple(recent[-_RECENT_WITNESSES:])
                # A new dict, since another thread may be reading the old one.
                eqn.originals = {n: o for n, o in eqn.originals.items() if n not in dropped} | {self.length: witness}


def matches(merged: Graph, traced: Graph, length: int) -> Match | None:
    matcher = _Matcher(length)
    is_same = merged.out_tree == traced.out_tree and matcher.graphs(merged, traced)
    return Match(length, matcher.witnesses) if is_same else None


def first_difference(merged: Graph, traced: Graph, length: int) -> Eqn | None:
    """The equation of `merged` at which, going back from the outputs, the two graphs are first seen to differ."""
    matcher = _Matcher(length)
    return None if matcher.graphs(merged, traced) else matcher.place


class _Matcher:
    def __init__(self, length: int) -> None:
        self.length = length
        self.sizes: dict[Expr, int] = {}
        self.witnesses: dict[Eqn, JaxprEqn] = {}
        self.place: Eqn | None = None  # what makes the value that is being compared, or else what reads it

    def number(self, e: Any) -> Any:
        if not isinstance(e, Expr):
            return e
        if e not in self.sizes:
            self.sizes[e] = at_length(e, self.length)
        return self.sizes[e]

    def shape(self, v: Var) -> tuple[int, ...]:
        return tuple(map(self.number, v.shape))

    def origin(self, v: Var) -> Var:
        """Skip what changes neither the elements nor their order: JAX drops such steps at some lengths."""
        while (eqn := v.eqn) is not None:
            shape, params = self.shape(v), eqn.params
            whole = [x for x in eqn.inputs if math.prod(self.shape(x)) == math.prod(shape) and x.dtype == v.dtype]
            if eqn.name == "pad":
                keeps = eqn.inputs[0] in whole and not any(self.number(lo) for lo, _, _ in params["padding_config"])
            elif eqn.name == "rev":
                keeps = all(shape[axis] == 1 for axis in params["dimensions"])
            elif eqn.name == "transpose":
                order = [axis for axis, n in zip(params["permutation"], shape, strict=True) if n > 1]
                keeps = order == sorted(order)
            else:
                keeps = eqn.name in (*_RESHAPES, "concatenate", "convert_element_type")
                keeps &= eqn.name != "reshape" or params["dimensions"] is None
            if not (keeps and whole):
                break
            v = whole[0]
        return v

    def operands(self, v: Var) -> list[Var]:
        assert v.eqn is not None
        return [x for x in v.eqn.inputs if v.eqn.name != "concatenate" or 0 not in self.shape(x)]

    def graphs(self, merged: Graph, traced: Graph) -> bool:
        if len(merged.outputs) != len(traced.outputs):
            return False
        inputs = set(zip(merged.inputs, traced.inputs, strict=True))
        pending = [(a, b, self.place) for a, b in zip(merged.outputs, traced.outputs, strict=True)]
        compared = set()
        while pending:
            a, b, reader = pending.pop()
            self.place = a.eqn or reader
            shape, other = self.shape(a), self.shape(b)
            if a.dtype != b.dtype or (shape != other and (math.prod(shape), math.prod(other)) != (1, 1)):
                return False
            if 0 in shape:
                continue
            a, b = self.origin(a), self.origin(b)
            if a.eqn is None or b.eqn is None:
                if (a, b) not in inputs and not self.constants(a, b):
                    return False
            elif (a.eqn.name, a.slot, self.shape(a)) != (b.eqn.name, b.slot, b.shape):
                return False
            elif (a.eqn, b.eqn) not in compared:
                compared.add((a.eqn, b.eqn))
                ours, theirs = self.operands(a), self.operands(b)
                keys = a.eqn.params.keys() - {"limit_indices"}  # the shape says it, without the slack of a stride
                if len(ours) != len(theirs) or not all(self.params(a.eqn.params[k], b.eqn.params[k]) for k in keys):
                    return False
                if a.eqn.has_custom_derivative:
                    self.witnesses[a.eqn] = b.eqn.original
                pending += [(x, y, a.eqn) for x, y in zip(ours, theirs, strict=True)]
        return True

    def constants(self, a: Var, b: Var) -> bool:
        if a.constant is None or b.constant is None:
            return False
        if not isinstance(a.constant, Pattern):
            return same_array(a.constant, b.constant)
        if isinstance(b.constant, jax.core.Tracer) or b.constant.size != math.prod(self.shape(a)):
            return False
        return a.constant.gives(np.asarray(b.constant).reshape(self.shape(a)), a.shape, self.length)

    def params(self, a: Any, b: Any) -> bool:
        if isinstance(a, Graph):
            return isinstance(b, Graph) and self.graphs(a, b)
        if isinstance(a, (tuple, list)):
            return isinstance(b, (tuple, list)) and len(a) == len(b) and all(map(self.params, a, b))
        return same_param(self.number(a), b)
