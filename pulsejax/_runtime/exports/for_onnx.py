"""Write a model as one ONNX graph: a step if it is given a whole pulse, and otherwise the end."""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pulsejax._lower.onnx.rules  # noqa: F401
from pulsejax._define.arrays import Array
from pulsejax._errors import PulsifyError
from pulsejax._ir.steps import Flag
from pulsejax._lower.flat.expressions import INT32, is_float
from pulsejax._lower.flat.graphs import (
    ArrayType,
    check_supported,
    graph_of,
    part_count,
    part_dtype,
    types_of,
)
from pulsejax._lower.onnx import protos
from pulsejax._lower.onnx.builder import ANY_SIZE, INT64, Builder, Tensor, blank, carrier
from pulsejax._lower.onnx.elements import applied, converted, mapped
from pulsejax._lower.onnx.rules.control import either, hopefully
from pulsejax._lower.onnx.translate import Value, flat, parts, translate
from pulsejax._lower.program import State
from pulsejax._runtime import archive
from pulsejax._runtime.engine import chunk_examples
from pulsejax._runtime.exports import contract
from pulsejax._runtime.planned import Planned

_MOST_INSIDE = 2**31 - 2**27  # bytes of weights. A protocol buffer ends at 2 GiB.
_OWN_NAMES = re.compile(r"(input|output|state|next_state)_\d+|flags|#.*")


def export(path: archive.Path, planned: Planned, originals: Sequence[Array]) -> None:
    archive.check_target(path)
    with contract.exporting(planned, "an ONNX file"):
        model = _Graph(planned, originals).model()
    with contextlib.ExitStack() as files:
        file, data = files.enter_context(archive.replacing(path)), None
        if model.weight_bytes > _MOST_INSIDE:
            beside = f"{os.fspath(path)}.data"
            data = os.path.basename(beside), files.enter_context(archive.replacing(beside))
        model.write(file, data)


class _Packing:
    """The state's arrays, end to end in one tensor for each type that they are stored in."""

    def __init__(self, types: Sequence[ArrayType]) -> None:
        self._counts = [part_count(x.dtype) for x in types]
        self._parts = [
            blank(part_dtype(x.dtype), x.shape) for x, n in zip(types, self._counts, strict=True) for _ in range(n)
        ]
        self._groups: dict[np.dtype, list[int]] = {}
        for k, x in enumerate(self._parts):
            if x.size:
                self._groups.setdefault(x.stored, []).append(k)
        self.inputs = [
            Tensor(dtype, (sum(self._parts[k].size for k in group),), dtype, f"state_{number}")
            for number, (dtype, group) in enumerate(self._groups.items())
        ]

    def unpack(self, b: Builder) -> list[Value]:
        found = list(self._parts)
        for packed, group in zip(self.inputs, self._groups.values(), strict=True):
            for k, x in zip(group, b.split(packed, [found[k].size for k in group], 0), strict=True):
                found[k] = b.reshape(x, found[k].shape).as_type(found[k].dtype)
        rest = iter(found)
        return [tuple(itertools.islice(rest, count)) for count in self._counts]

    def pack(self, b: Builder, leaves: Sequence[Value]) -> list[Tensor]:
        xs = flat(b, leaves)
        return [b.concatenate([b.reshape(xs[k], [xs[k].size]) for k in group], 0) for group in self._groups.values()]


class _Graph:
    def __init__(self, planned: Planned, originals: Sequence[Array]) -> None:
        self._planned, self._program, self._b = planned, planned.program("onnx"), Builder()
        self._weights, self._shared = self._program.prepare(originals), planned.shared_constants(originals)
        signature = planned.signature
        self._state = planned.state_types._replace(derived=())
        self._packing = _Packing(types_of(self._state))
        self._inputs = [
            _port(f"input_{k}", port.dtype, [ANY_SIZE if a == port.axis else n for a, n in enumerate(port.shape)])
            for k, port in enumerate(signature.ports)
        ]
        self._controls = [_port(x.name, x.dtype, x.shape) for x in signature.controls.leaves]
        for x in planned.plan.outputs:
            _port("an output", x.dtype, ())
        if taken := [x.name for x in self._controls if _OWN_NAMES.fullmatch(x.name)]:
            raise PulsifyError(f"the control {taken[0]} has a name that the ONNX file needs. Rename it.")

    def model(self) -> protos.Model:
        b, planned = self._b, self._planned
        with b.block([*self._inputs, *self._packing.inputs, *self._controls]) as block:
            counts = [
                b.op("Shape", [x], [1], INT64, start=port.axis, end=port.axis + 1)
                for x, port in zip(self._inputs, planned.signature.ports, strict=True)
            ]
            is_step, *others = (
                mapped(b, lambda count, n=n: count.eq(n), count)
                for count, n in zip(counts, contract.rates(planned)["pulse"], strict=True)
            )
            for other in others:
                is_step = applied(b, "and", is_step, other)
            block.outputs = either(b, is_step, lambda: hopefully(b, self._step), lambda: self._end(counts))
        names = [f"output_{k}" for k in range(len(planned.outputs))]
        names += [*(f"next_{x.name}" for x in self._packing.inputs), "flags"]
        about = contract.rates(planned) | {"flags": {flag.name: flag.value for flag in Flag}}
        return protos.Model(block, names, {key: json.dumps(value) for key, value in about.items()})

    def _run(self, fn: Callable[..., Any], chunks: Sequence[Tensor], *others: Tensor) -> Any:
        """`fn(weights, state, chunks, *others)`, with values of the graph in place of its arrays."""
        b, planned, constants = self._b, self._planned, [*self._weights, *self._shared]
        tensors = [*(b.cast(x, x.dtype, carrier(x.dtype)) for x in (*self._controls, *chunks)), *others]
        examples = self._weights, self._shared, self._state, self._controls, list(chunks), others
        leaves, tree = jax.tree.flatten(examples)
        trees: list[Any] = []

        def of_leaves(*arrays: Any) -> list[Any]:
            weights, shared, state, controls, given, rest = jax.tree.unflatten(tree, arrays)
            state = state._replace(derived=planned.derive(shared, controls))
            if planned.plan.lead_in:  # the caller starts from zeros
                first = lambda: self._program.init(weights, state.derived).buffers
                state = state._replace(buffers=lax.cond(state.clock == 0, first, lambda: state.buffers))
            results, own = jax.tree.flatten(fn(weights, state, given, *rest))
            trees.append(own)
            return results

        values = translate(
            b, graph_of(of_leaves, leaves), [*constants, *self._packing.unpack(b), *((x,) for x in tensors)]
        )
        return trees[0].unflatten(values)

    def _step(self) -> list[Tensor]:
        b, planned = self._b, self._planned

        def step(weights: list[Array], state: State, chunks: list[Array]) -> Any:
            after, results = self._program.step(weights, state, chunks, guarded=False)
            flags = contract.with_position_check(planned, state.clock, after.flags)
            real = contract.real_frames(planned, state.clock, flags, results)
            return real, jax.tree.leaves(after._replace(flags=flags, derived=())), flags

        examples = zip(self._inputs, chunk_examples(planned, 1), strict=True)
        real, state, flags = self._run(step, [_reshaped(b, x, chunk.shape) for x, chunk in examples])
        untimed = [x for x in planned.plan.outputs if not x.axes]
        return self._results(real, [_not_yet(x.sized(), x.dtype) for x in untimed], self._packing.pack(b, state), flags)

    def _end(self, counts: Sequence[Tensor]) -> list[Tensor]:
        b, planned, ports = self._b, self._planned, self._planned.signature.ports

        def end(weights: list[Array], state: State, chunks: list[Array], *counts: Any) -> Any:
            rest = counts[0] // planned.unit
            agree = jnp.stack([count == rest * port.unit for count, port in zip(counts, ports, strict=True)])
            rest = jnp.where(agree.all() & (rest < planned.plan.pulse), rest, -1)
            after, results = self._program.end(weights, state, chunks, rest, guarded=False)
            real = contract.real_frames(planned, state.clock, after.flags, results, rest)
            untimed = [y for out, y in zip(planned.outputs, results, strict=True) if out.axis is None]
            return real, untimed, jnp.stack([state.clock, after.flags | int(Flag.BAD_LENGTH)]), after.flags

        chunks = []
        for x, port, blanks in zip(self._inputs, ports, chunk_examples(planned, 1), strict=True):
            x, filler = b.cast(x, x.dtype, carrier(x.dtype)), b.full(ArrayType(blanks.shape, x.dtype), 0)
            longer = b.op("Concat", [x, filler], x.shape, axis=port.axis)
            chunk = b.op("Slice", [longer, [0], [blanks.shape[port.axis]], [port.axis]], blanks.shape)
            chunks.append(_reshaped(b, chunk, blanks.shape))
        real, untimed, ended, flags = self._run(end, chunks, *(b.reshape(converted(b, n, INT32), ()) for n in counts))
        # The clock and the flags come first. Any later call finds BAD_LENGTH there.
        counters, *buffers = self._packing.inputs
        rest = [b.slice(counters, {0: range(2, counters.size)})] if counters.size > 2 else []
        return self._results(real, untimed, [b.concatenate([*parts(b, ended), *rest], 0), *buffers], flags)

    def _results(
        self, real: Sequence[Any], untimed: Sequence[Value], state: list[Tensor], flags: Value
    ) -> list[Tensor]:
        b, outputs, timed, others = self._b, [], iter(real), iter(untimed)
        for out in self._planned.outputs:
            if out.axis is None:
                (y,) = parts(b, next(others))
            else:
                (y, *bounds), axis = flat(b, next(timed)), 0 if out.listing else out.axis
                start, stop = (b.reshape(converted(b, bound, INT64), [1]) for bound in bounds)
                y = b.op(
                    "Slice", [y, start, stop, [axis]], [ANY_SIZE if a == axis else n for a, n in enumerate(y.shape)]
                )
            outputs.append(b.cast(y, y.dtype, y.dtype))
        return [*outputs, *state, *parts(b, flags)]


def _port(name: str, dtype: np.dtype, shape: Sequence[int]) -> Tensor:
    check_supported(dtype)
    if dtype.kind == "c":
        advice = "Take and return real arrays, such as jnp.stack([z.real, z.imag], -1)."
        raise PulsifyError(f"{name} is complex, and ONNX Runtime has no complex tensors.", advice=advice)
    return Tensor(dtype, tuple(shape), dtype, name)


def _reshaped(b: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    """With a shape that a runtime knows when it loads the graph."""
    return b.op("Reshape", [b.cast(x, x.dtype, carrier(x.dtype)), shape], shape, allowzero=1)


def _not_yet(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """What stands for a summary before the end: nothing, if it has an axis to be empty along."""
    return np.zeros((0, *shape[1:]), dtype) if shape else np.array(math.nan if is_float(dtype) else 0, dtype)
