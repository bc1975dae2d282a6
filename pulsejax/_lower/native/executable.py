"""The driver: a function to a graph, to steps, to machine code; and that code joined to arrays."""

import copy
import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import pulsejax._lower.native.rules  # noqa: F401
from pulsejax._lower.flat.graphs import (
    ArrayType,
    check_supported,
    graph_of,
    part_dtype,
    shape_of,
)
from pulsejax._lower.native import machine, passes
from pulsejax._lower.native.assembler import Module
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.generate import Code, Site, generate
from pulsejax._lower.native.rules.control import flat
from pulsejax._lower.native.steps import Step
from pulsejax._lower.native.stock import Stock, Weight, aligned_zeros, padded, results_of
from pulsejax._lower.native.target import Target
from pulsejax._lower.native.translate import Parts, parts_of, translate
from pulsejax._lower.native.views import Buffer
from pulsejax._lower.native.weights import Weights
from pulsejax._trace.graph import Graph, Var, follows_from, live
from pulsejax._trace.run import Runner

# Work on constants is done once, unless it only makes views of them.
_VIEWS = {"broadcast_in_dim", "iota", "reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}


def trace(fn: Callable[..., Sequence[Any]], constants: Sequence[Weight], types: Sequence[ArrayType]) -> Graph:
    """The graph of `fn(*constants, *arrays)`, as a function of the arrays."""
    graph = graph_of(fn, [*constants, *types])
    for x, weight in zip(graph.inputs, constants, strict=False):
        x.constant = weight
    return dataclasses.replace(graph, inputs=graph.inputs[len(constants) :])


def allocate(types: Sequence[ArrayType]) -> list[np.ndarray]:
    """Zeroed arrays, side by side in one block."""
    block, arrays = aligned_zeros(sum(padded(x.nbytes) for x in types)), []
    for x in types:
        arrays.append(block[: x.nbytes].view(x.dtype).reshape(x.shape))
        block = block[padded(x.nbytes) :]
    return arrays


def folded(graph: Graph) -> Graph:
    """With its work on constants done, by a program of its own that runs here."""
    fixed = follows_from([], graph.eqns)
    computed: set[Var] = set()
    for eqn in fixed:
        is_widening = eqn.name == "convert_element_type" and eqn.inputs[0].dtype.name in ("bfloat16", "float16")
        if not (eqn.name in _VIEWS or is_widening) or not computed.isdisjoint(eqn.inputs):
            computed.update(eqn.outputs)
    work = {x.eqn for x in computed}
    rest = [eqn for eqn in graph.eqns if eqn not in work or eqn.name in _VIEWS]
    used = dict.fromkeys([*(x for eqn in live(rest, graph.outputs) for x in eqn.inputs), *graph.outputs])
    wanted = [x for x in used if x in computed and x.eqn and x.eqn.name not in _VIEWS]
    own = {x for x in graph.constants() if isinstance(x.constant, Weight)}
    for eqn in fixed:
        if not own.isdisjoint(eqn.inputs):
            own.update(eqn.outputs)
    for group in [x for x in wanted if x not in own], [x for x in wanted if x in own]:
        if group:
            _fold(Graph([], live(fixed, group), group), is_known=group[0] not in own)
    return dataclasses.replace(graph, eqns=live(rest, graph.outputs))


def _fold(graph: Graph, is_known: bool) -> None:
    once = Executable(lower(graph, machine.host(), Weights()), machine.host())
    results = once() if is_known else results_of(lambda stock: once.given(stock)(), once.types)
    for x, values in zip(graph.outputs, results, strict=True):
        x.constant = values


class Prepared(NamedTuple):
    """`views` only makes views of the finished `weights`, so that none is copied."""

    weights: list[Weight]
    views: Callable[[Sequence[Any]], Sequence[Any]]


def precomputed(fn: Callable[..., Sequence[Any]], constants: Sequence[Weight]) -> Prepared:
    """`fn(*constants)`, for programs to trace."""
    graph = folded(trace(fn, constants, []))
    read = [*graph.outputs, *(x for eqn in graph.eqns for x in eqn.inputs)]
    weights = {x: x.constant for x in read if isinstance(x.constant, Weight)}
    for x in weights:
        x.constant = None
    views = functools.partial(Runner().graph, dataclasses.replace(graph, inputs=list(weights)))
    return Prepared(list(weights.values()), views)


def check(graph: Graph) -> None:
    """Raises `Unsupported` as `build` would, at a fraction of the cost."""
    translate(Builder(machine.host()), graph, _ports(graph.inputs, ())[1])


class Lowered(NamedTuple):
    """`types` are those of the arrays in the table: the inputs, and then the outputs that replace none."""

    code: Code
    types: list[ArrayType]
    inputs: int


def _steps(graph: Graph, arrays: Sequence[Parts], updates: int, target: Target) -> list[Step]:
    b, count = Builder(target), len(graph.inputs)
    results = translate(b, graph, arrays[:count])
    b.origin = None
    b.assign(flat(arrays[count:]), flat(results[updates:]))
    b.assign(flat(arrays[:updates]), flat(results[:updates]))
    steps = passes.in_place(b.steps, [parts[0].buffer for parts in arrays[:updates]], b.clones)
    return passes.without_dead(passes.fused(passes.without_dead(steps), target))


def _ports(ports: Sequence[Var], orders: Sequence[Sequence[int]]) -> tuple[list[ArrayType], list[Parts]]:
    types, arrays = [], []
    for x, order in itertools.zip_longest(ports, orders):
        check_supported(x.dtype)
        types.append(ArrayType(tuple(shape_of(x)[axis] for axis in order or range(len(x.shape))), x.dtype))
        dtype = part_dtype(x.dtype)
        arrays.append(parts_of(Buffer(dtype, types[-1].nbytes // dtype.itemsize, is_external=True), x, order))
    return types, arrays


def lower(
    graph: Graph,
    target: Target,
    weights: Weights,
    orders: Sequence[Sequence[int]] = (),
    updates: int = 0,
    is_timed: bool = False,
    site: Site | None = None,
) -> Lowered:
    """The first `updates` outputs overwrite the first inputs.

    `orders` say how the first inputs' axes lie in memory, outermost first. Other arrays are row-major.
    """
    types, arrays = _ports([*graph.inputs, *graph.outputs[updates:]], orders)
    steps, externals = _steps(graph, arrays, updates, target), [parts[0].buffer for parts in arrays]
    if is_timed:
        types.append(ArrayType((len(steps),), np.dtype(np.int64)))
        externals.append(Buffer(types[-1].dtype, len(steps), is_external=True))
    return Lowered(
        generate(steps, externals, site or Site(Module(target)), weights, is_timed), types, len(graph.inputs)
    )


class Executable:
    """Machine code for this process. It keeps nothing between calls, so threads may share it."""

    def __init__(self, lowered: Lowered, target: Target) -> None:
        self.code, self.types, self.inputs = lowered
        self._loaded = machine.load(self.code.text, target)
        self._constants = self.code.constants

    def given(self, stock: Stock) -> "Executable":
        """The same code, with one model's weights."""
        ready = copy.copy(self)
        ready._constants = [stock[x] for x in self.code.constants]
        return ready

    @functools.cached_property
    def _addresses(self) -> list[int]:
        constants: list[Any] = self._constants
        return [x.ctypes.data for x in constants]

    def bound(self, arrays: Sequence[np.ndarray], scratch: np.ndarray | None = None) -> Callable[[], None]:
        """A call on these arrays, which it keeps alive. All the checking is done here, and none in the call."""
        scratch = aligned_zeros(self.code.scratch_bytes) if scratch is None else scratch
        assert [(x.shape, x.dtype) for x in arrays] == self.types and scratch.nbytes >= self.code.scratch_bytes
        assert all(x.flags.c_contiguous and x.flags.aligned for x in (*arrays, scratch))
        table = np.array([*(x.ctypes.data for x in (*arrays, scratch)), *self._addresses], np.uintp)
        call = functools.partial(self._loaded.run, ctypes.c_void_p(table.ctypes.data))
        vars(call)["owners"] = self, table, list(arrays), scratch
        return call

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The outputs that replace no input. State is updated in place."""
        outputs = allocate(self.types[self.inputs :])
        self.bound([*inputs, *outputs])()
        return outputs


def build(
    graph: Graph,
    weights: Weights,
    orders: Sequence[Sequence[int]] = (),
    updates: int = 0,
    target: Target | None = None,
    is_timed: bool = False,
) -> Executable:
    """Raises `Unsupported`. `target` must be one that this machine can run."""
    target = target or machine.host()
    return Executable(lower(folded(graph), target, weights, orders, updates, is_timed), target)
