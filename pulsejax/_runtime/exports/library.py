"""Write a model as a C header and one object file, which holds the native engine's code and the weights."""

import functools
import hashlib
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pulsejax._errors import PulsifyError
from pulsejax._lower.flat.expressions import INT32
from pulsejax._lower.flat.graphs import ArrayType, check_supported, types_of
from pulsejax._lower.native import executable, machine
from pulsejax._lower.native.assembler import Function, Module
from pulsejax._lower.native.generate import Site
from pulsejax._lower.native.stock import Stock, padded
from pulsejax._lower.native.target import Target, named
from pulsejax._lower.native.views import Buffer
from pulsejax._lower.native.weights import Weights, arguments
from pulsejax._runtime import archive
from pulsejax._runtime.builds import Builds, Functions
from pulsejax._runtime.exports import contract, driver
from pulsejax._runtime.exports.header import header
from pulsejax._runtime.exports.layout import Array, Layout, Region, Start
from pulsejax._runtime.limits import brief
from pulsejax._runtime.planned import Planned
from pulsejax._trace.graph import Graph

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,62}")
_MOST_BYTES = 2**31 - 2**27  # code reaches its weights, and WebAssembly its memory, by 32-bit offsets
_COUNT = ArrayType((), INT32)


def export(folder: archive.Path, planned: Planned, originals: Sequence[Any], name: str, target: str | None) -> None:
    if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
        raise PulsifyError(f"name must be an ASCII letter and then up to 62 letters, digits or _, not {brief(name)}.")
    chosen = machine.host() if target is None else named(target)
    if not isinstance(folder, (str, os.PathLike)) or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise PulsifyError(f"expected the path of a folder, not {brief(folder)}.")
    controls = _control_names(planned)
    with contract.exporting(planned, "an exported library"):
        library = _Library(planned, originals, chosen)
        layout = library.layout(controls)
        code = library.object_code(name, layout)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise PulsifyError(f"cannot make {folder}: {str(error.strerror).lower()}.") from None
    stem = os.path.join(folder, name)
    with archive.replacing(f"{stem}.h") as declarations, archive.replacing(f"{stem}.o") as definitions:
        declarations.write(header(name, chosen.triple, layout, planned.min_length, planned.max_length).encode())
        definitions.write(code)


def _control_names(planned: Planned) -> list[str]:
    """`filter['gain']` is `filter_gain`."""
    names: list[str] = []
    for leaf in planned.signature.controls.leaves:
        name = "_".join(re.findall(r"[^\[\]'.]+", leaf.name))
        if not _IDENTIFIER.fullmatch(name) or name in names:
            raise PulsifyError(f"the control {brief(leaf.name)} gives no C name of its own. Rename it.")
        names.append(name)
    return names


class _Library:
    """Every program takes the state, and then its own arrays. Those of one role share a buffer."""

    def __init__(self, planned: Planned, originals: Sequence[Any], target: Target) -> None:
        check_supported(*(x.dtype for x in planned.plan.outputs))
        self._planned, self._originals, self._module = planned, originals, Module(target)
        self._functions = Functions(planned)
        self._builds, self._stock = Builds(self._functions, arguments(originals)), Stock(originals)
        self._memory, self._region, self._packed = Region(), Region(), Weights()
        self._constants: dict[bytes, tuple[int, np.ndarray]] = {}

    def _chunks(self, width: int) -> list[ArrayType]:
        plan, ports = self._planned.plan, self._planned.signature.ports
        shapes = [(width * plan.pulse * x.unit, *x.shape[: x.axis], *x.shape[x.axis + 1 :]) for x in ports]
        return [ArrayType(shape, port.dtype) for shape, port in zip(shapes, ports, strict=True)]

    def _as_bound(self, arrays: Sequence[Any]) -> list[Any]:
        """The state and the chunks, with time where the function has it."""
        count, ports = len(self._functions.state), self._planned.signature.ports
        return [
            *arrays[:count],
            *(jnp.moveaxis(x, 0, port.axis) for port, x in zip(ports, arrays[count:], strict=False)),
        ]

    def _results(self, real: Sequence[contract.Real], results: Sequence[Any], flags: Any) -> list[Any]:
        """Each output with time first, and then where its real frames start and stop. A step has no summaries."""
        frames, ranges, timed = [], [], iter(real)
        for out, y in zip(self._planned.outputs, results, strict=True):
            if out.axis is None:
                frames.append(jnp.zeros(0) if y is None else y[None])
                ranges += [np.int32(0), np.int32(1)]
            else:
                y, *bounds = next(timed)
                frames.append(y if out.listing else jnp.moveaxis(y, out.axis, 0))
                ranges += bounds
        return [*frames, jnp.stack([*ranges, flags])]

    def _step(self, width: int, weights: Sequence[Any], *arrays: Any) -> list[Any]:
        planned, (clock, *_) = self._planned, arrays
        after, results = self._functions.advanced(width, weights, self._as_bound(arrays))
        flags = contract.with_position_check(planned, clock, after.flags)
        real = contract.real_frames(planned, clock, flags, results)
        return [*jax.tree.leaves(after._replace(flags=flags)), *self._results(real, results, flags)]

    def _end(self, weights: Sequence[Any], *arrays: Any) -> list[Any]:
        clock, *_, rest = arrays
        *results, flags = self._functions.end(weights, *self._as_bound(arrays), rest)
        return self._results(contract.real_frames(self._planned, clock, flags, results, rest), results, flags)

    def _steer(self, weights: Sequence[Any], originals: Sequence[Any], *arrays: Any) -> list[Any]:
        """Frames that come before the input are made again, if none has been given out."""
        functions, count = self._functions, len(self._functions.state)
        state = functions.tree.unflatten(arrays[:count])._replace(derived=functions.derive(*originals, *arrays[count:]))
        if self._planned.plan.lead_in:
            first = lambda: functions.program.physical(functions.program.init(weights, state.derived)).buffers
            state = state._replace(buffers=lax.cond(state.clock == 0, first, lambda: state.buffers))
        return jax.tree.leaves(state)

    def layout(self, control_names: Sequence[str]) -> Layout:
        """Also writes the programs."""
        planned, functions, place = self._planned, self._functions, self._memory.offset
        state, width, graph = functions.state, functions.backlog_width, self._builds.graph
        steps = {n: graph(functools.partial(self._step, n), state + self._chunks(n)) for n in (1, width)}
        end = graph(self._end, [*state, *self._chunks(1), _COUNT])
        *at_close, ranges = types_of(end.outputs)
        each, widest = (types_of(steps[n].outputs[len(state) : -1]) for n in (1, width))

        held = [place(("state", k), x.nbytes) for k, x in enumerate(state)]
        inputs, outputs = [], []
        for k, x in enumerate(self._chunks(width)):
            inputs.append(Array(place(("input", k), x.nbytes), _frame(x), x.shape[0] // width))
        for k, (out, one, most, last) in enumerate(zip(planned.outputs, each, widest, at_close, strict=True)):
            offset = place(("output", k), max(most.nbytes, last.nbytes))
            outputs.append(Array(offset, _frame(last), one.shape[0], out.delay or 0, last.shape[0]))
        controls = {
            name: Array(place(name, x.nbytes), x)
            for name, x in zip(control_names, functions.control_types, strict=True)
        }
        waiting, bounds, scratch = (
            place(("waiting",), _COUNT.nbytes),
            place(("ranges",), ranges.nbytes),
            self._memory.size,
        )

        given, results = [x.offset for x in inputs], [*(y.offset for y in outputs), bounds]
        programs = {f"step.{n}": (step, len(state), [*given, *results]) for n, step in steps.items()}
        programs["end"] = end, 0, [*given, waiting, *results]
        if controls:
            steer = self._builds.graph_with_arguments(self._steer, state + functions.control_types)
            programs["steer"] = steer, len(state), [x.offset for x in controls.values()]
        size = scratch + max(
            self._write(name, program, updates, [*held, *offsets, scratch])
            for name, (program, updates, offsets) in programs.items()
        )
        starts = [*self._starts(held, [x.offset for x in controls.values()]), Start(waiting, 0, 0, _COUNT.nbytes)]
        return Layout(
            padded(size), planned.plan.pulse, width, inputs, outputs, controls, starts, held[1], waiting, bounds
        )

    def _write(self, name: str, graph: Graph, updates: int, offsets: Sequence[int]) -> int:
        """Gives the scratch that it needs."""

        def locate(fn: Function, slot: int, buffer: Buffer) -> str:
            if buffer.values is None:
                return fn.pure(f"getelementptr i8, ptr %table, i64 {offsets[slot]}")
            return fn.pure(f"getelementptr i8, ptr {driver.WEIGHTS}, i64 {self._constant(self._stock[buffer.values])}")

        site, target = Site(self._module, name, locate), self._module.target
        lowered = executable.lower(
            executable.folded(graph), target, self._packed, self._functions.orders, updates, site=site
        )
        return lowered.code.scratch_bytes

    def _constant(self, array: np.ndarray) -> int:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        offset = self._region.offset(digest := hashlib.sha256(content.data).digest(), content.size)
        self._constants[digest] = offset, content
        return offset

    def _starts(self, held: Sequence[int], controls: Sequence[int]) -> list[Start]:
        planned, functions = self._planned, self._functions
        derived = [np.array(x, order="C") for x in planned.default_derived(self._originals)]
        first = planned.zero_state(derived)
        if planned.plan.lead_in:
            first = jax.tree.unflatten(jax.tree.structure(first), self._builds.init().given(self._stock)(*derived))
        arrays = [
            x.transpose(order)
            for x, order in zip(jax.tree.leaves(functions.program.physical(first)), functions.orders, strict=True)
        ]
        pairs = zip(planned.signature.control_places, functions.control_types, strict=True)
        arrays += [np.asarray(self._originals[k], x.dtype) for k, x in pairs]
        starts = []
        for offset, x in zip([*held, *controls], arrays, strict=True):
            content = np.frombuffer(x.tobytes().rstrip(b"\0"), np.uint8)
            starts.append(Start(offset, self._constant(content), content.size, x.nbytes - content.size))
        return starts

    def object_code(self, name: str, layout: Layout) -> bytearray:
        """LLVM is slow to parse weights, so it leaves room for them behind a mark."""
        if (size := max(self._region.size, layout.size)) > _MOST_BYTES:
            advice = "Store the weights in 16 bits, lower max_length, or use export_onnx."
            raise PulsifyError(
                f"a library's weights and state may each take {_MOST_BYTES} bytes, not {size}.", advice=advice
            )
        driver.write_entries(self._module, name, layout)
        mark = hashlib.sha256(self._module.text().encode()).hexdigest()
        kinds = f"[{len(mark)} x i8]", f"[{self._region.size} x i8]"
        self._module.texts.append(
            f"{driver.WEIGHTS} = internal externally_initialized constant <{{{', '.join(kinds)}}}> "
            f'<{{{kinds[0]} c"{mark}", {kinds[1]} zeroinitializer}}>, align 64'
        )
        code = bytearray(machine.object_code(self._module.text(), self._module.target))
        start = code.index(mark.encode())
        for offset, content in self._constants.values():
            code[start + offset : start + offset + content.size] = content.data
        return code


def _frame(x: ArrayType) -> ArrayType:
    return ArrayType(x.shape[1:], x.dtype)
