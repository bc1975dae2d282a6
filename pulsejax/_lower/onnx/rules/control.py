"""Calls, branches and loops."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from pulsejax._lower.flat.expressions import BOOL
from pulsejax._lower.flat.graphs import (
    check_supported,
    graph_of,
    part_count,
    part_dtype,
    rule,
    shape_of,
)
from pulsejax._lower.onnx import gru
from pulsejax._lower.onnx.builder import ANY_SIZE, INT64, Builder, Tensor, blank
from pulsejax._lower.onnx.elements import mapped
from pulsejax._lower.onnx.translate import GENERAL, Parts, Value, flat, parts, translate
from pulsejax._trace.graph import Eqn, Var
from pulsejax._trace.run import Runner, scan_parts


def _blanks(variables: Sequence[Var]) -> list[Parts]:
    check_supported(*(x.dtype for x in variables))
    return [tuple(blank(part_dtype(x.dtype), shape_of(x)) for _ in range(part_count(x.dtype))) for x in variables]


def _grouped(tensors: Sequence[Tensor], variables: Sequence[Var]) -> list[Value]:
    rest = iter(tensors)
    return [tuple(next(rest) for _ in group) for group in _blanks(variables)]


def either(b: Builder, test: Tensor, *branches: Callable[[], list[Tensor]]) -> list[Tensor]:
    """The results of the first branch if `test` holds, and else of the second."""
    blocks = []
    for branch in branches:
        with b.block() as block:
            block.outputs = branch()
        blocks.append(block)
    results = [
        Tensor(x.dtype, tuple(n if n == m else ANY_SIZE for n, m in zip(x.shape, y.shape, strict=True)), x.stored)
        for x, y in zip(*(block.outputs for block in blocks), strict=True)
    ]
    return b.node("If", [test], results, then_branch=blocks[0], else_branch=blocks[1])


def hopefully(b: Builder, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
    """With operators that are right only on finite numbers, and again without them if the run meets another."""
    assumed: list[Tensor] = []
    b.assumed_finite = assumed
    results, b.assumed_finite = compute(), None
    if not assumed:
        return results
    squares = [b.op("ReduceSumSquare", [x], (), keepdims=0) for x in assumed]
    return either(b, mapped(b, lambda total: total < np.inf, b.op("Sum", squares, ())), lambda: results, compute)


@rule(GENERAL, "custom_jvp_call custom_vjp_call")
def _call(b: Builder, eqn: Eqn, *args: Value) -> list[Value]:
    return translate(b, eqn.params["call_jaxpr"], args)


@rule(GENERAL, "cond")
def _cond(b: Builder, eqn: Eqn, index: Value, *args: Value) -> list[Value]:
    graphs = eqn.params["branches"]
    if not isinstance(index, tuple):
        return translate(b, graphs[int(index)], args)

    def among(first: int, stop: int) -> list[Tensor]:
        if (middle := (first + stop) // 2) == first:
            return flat(b, translate(b, graphs[first], args))
        halves = functools.partial(among, first, middle), functools.partial(among, middle, stop)
        return either(b, mapped(b, lambda k: k < middle, *index), *halves)

    return _grouped(among(0, len(graphs)), eqn.outputs)


@rule(GENERAL, "scan")
def _scan(b: Builder, eqn: Eqn, *args: Value) -> Sequence[Value]:
    consts, starts, xs = scan_parts(eqn, args)
    length, body = eqn.params["length"], eqn.params["jaxpr"]
    if length == 0:
        return [*starts, *_blanks(eqn.outputs[len(starts) :])]
    if (recognised := gru.as_operator(b, eqn, args)) is not None:
        return recognised
    if length == 1:
        results = translate(b, body, [*consts, *starts, *(tuple(b.at(x, 0, 0) for x in parts(b, row)) for row in xs)])
        ys = [tuple(b.reshape(y, (1, *y.shape)) for y in parts(b, row)) for row in results[len(starts) :]]
        return [*results[: len(starts)], *ys]
    _, carry, rows = map(_blanks, scan_parts(eqn, body.inputs))
    counter = [] if xs else [b.constant(np.arange(length))]  # Scan needs an input to count its rounds by
    with b.block([*flat(b, [*carry, *rows]), *(blank(x.dtype, ()) for x in counter)]) as block:
        block.outputs = flat(b, translate(b, body, [*consts, *carry, *rows]))
    scanned, made, direction = [*flat(b, xs), *counter], _blanks(eqn.outputs), [int(eqn.params["reverse"])]
    options = {"num_scan_inputs": len(scanned), "scan_input_directions": direction * len(scanned)}
    if stacked := flat(b, made[len(starts) :]):
        options["scan_output_directions"] = direction * len(stacked)
    b.node("Scan", [*flat(b, starts), *scanned], flat(b, made), body=block, **options)
    return made


@rule(GENERAL, "while")
def _while(b: Builder, eqn: Eqn, *args: Value) -> Sequence[Value]:
    test, first = eqn.params["cond_jaxpr"], eqn.params["cond_nconsts"]
    if test.outputs[0].shape:  # under vmap: the runner writes it with one test for all rows
        return translate(b, graph_of(lambda *xs: Runner().eqn(eqn, xs), eqn.inputs), args)
    second, carry, results = first + eqn.params["body_nconsts"], _blanks(eqn.outputs), _blanks(eqn.outputs)
    with b.block([blank(INT64, ()), blank(BOOL, ()), *flat(b, carry)]) as block:
        following = translate(b, eqn.params["body_jaxpr"], [*args[first:second], *carry])
        block.outputs = flat(b, [*translate(b, test, [*args[:first], *following]), *following])
    goes_on = parts(b, translate(b, test, [*args[:first], *args[second:]])[0])
    b.node("Loop", [None, *goes_on, *flat(b, args[second:])], flat(b, results), body=block)
    return results
