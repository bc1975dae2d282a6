"""The native engine: a model's steps as machine code, on state in NumPy arrays."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pulsejax._lower.flat.graphs import ArrayType, Unsupported, blaming
from pulsejax._lower.native.executable import Executable, allocate
from pulsejax._lower.native.schedule import LARGE_BYTES
from pulsejax._lower.native.stock import Stock, aligned_zeros
from pulsejax._lower.native.weights import arguments
from pulsejax._lower.program import State
from pulsejax._runtime import limits
from pulsejax._runtime.binding import Arrays, Binding
from pulsejax._runtime.builds import Builds, Functions
from pulsejax._runtime.engine import Engine, Results

_FLAGS = 1  # among the state's leaves
# In the compiler's issue slots, of which a core has some 6,000 a microsecond.
_CALL, _PER_WEIGHT_BYTE = 6_000, 0.25
_XLA_CALL, _XLA_KERNEL, _XLA_SHARE = 200_000, 3_000, 150_000
_XLA_TRANSFORM, _XLA_PRODUCT, _XLA_OTHER = 0.4, 1.25, 1.75  # its time over ours: FFTs, large products, and the rest
_LARGEST_BATCH = 256


class Native(Engine):
    """Raises `Unsupported` for a model whose step it cannot run. XLA helps out with an end, or with controls."""

    name = platform = "native"

    def __init__(self, binding: Binding, siblings: Callable[[str], Engine]) -> None:
        super().__init__(binding, siblings)
        planned, given = binding.planned, arguments(binding.originals)
        self.functions = functions = planned.shared.once(Functions, lambda: Functions(planned))
        self._builds = planned.shared.once((Builds, *(x.narrower for x in given)), lambda: Builds(functions, given))
        self._stock = Stock(binding.originals)
        self.backlog_width, self.devices = functions.backlog_width, jax.local_devices(backend="cpu")[:1]
        self.state_bytes = limits.size_in_bytes(functions.state)
        self.has_result = [out.axis is not None for out in planned.outputs]
        with blaming(planned.graph):
            self.weight_bytes = sum(part.weight_bytes for part in self.step(1).code.parts)
            self.first = self.start(self.derive(binding.defaults))

    def program(self, build: Callable[..., Executable], *options: Any) -> Executable:
        """What a method of `Builds` makes, with this model's weights."""

        def make() -> Executable:
            builds = self._builds
            return self.planned.shared.once((builds, build, options), lambda: build(builds, *options)).given(
                self._stock
            )

        return self.once((build, *options), make)

    def _if_supported(self, build: Callable[..., Executable]) -> Executable | None:
        def is_supported() -> bool:
            try:
                self.program(build)
            except Unsupported:
                return False
            return True

        return self.program(build) if self.planned.shared.once(build, is_supported) else None

    def derive(self, controls: Arrays) -> Arrays:
        if self.planned.plan.controls.derived and (program := self._if_supported(Builds.derive)):
            return tuple(program(*(np.array(x, order="C") for x in controls)))
        return super().derive(controls)

    def follow(self, other: Engine) -> None:
        for key in other.made():
            if isinstance(key, tuple):
                self.program(*key)

    def lead_in(self, derived: Arrays) -> State:
        leaves = self.program(Builds.init)(*(np.array(x, order="C") for x in derived))
        return jax.tree.unflatten(jax.tree.structure(self.functions.logical), leaves)

    def step(self, width: int, streams: int = 1) -> Executable:
        return self.program(Builds.step, width, streams)

    def end(self) -> Executable | None:
        """None if it is left to XLA."""
        if (program := self._if_supported(Builds.end)) is None:
            self.siblings("xla").end()
        return program

    def solo(self, state: State) -> "NativeSolo":
        solo = NativeSolo(self, allocate(self.step(1).types[: len(self.functions.state)]))
        if state is self.first and not self.planned.plan.lead_in:  # pages that are never written cost nothing
            solo.steer(state.derived)
        else:
            solo.write(state)
        return solo

    def batch(self, slots: int, devices: Sequence[Any]) -> "NativeBatch":
        return NativeBatch(self, slots)

    def largest_batch(self) -> int:
        """Enough streams that a call, and reading the weights, take a twentieth of their time."""
        shared, own = _CALL + _PER_WEIGHT_BYTE * self.weight_bytes, sum(part.cost for part in self.step(1).code.parts)
        return min(1 << math.ceil(20 * shared / max(own, 1) - 1).bit_length(), _LARGEST_BATCH)

    def is_outpaced(self, streams: int, cores: int) -> bool:
        """Whether XLA should be faster. It has the better FFT, and spreads large products over several cores."""
        ours, theirs = 0.0, float(_XLA_CALL)
        for part in self.step(1).code.parts:
            cost = part.cost * streams
            if part.is_transform:
                share = _XLA_TRANSFORM
            elif part.weight_bytes < LARGE_BYTES:
                share = _XLA_OTHER
            else:
                has_many_rows = cost > 2 * part.weight_bytes or part.rounds > 1
                threads = min(cores, max(cost / part.rounds / _XLA_SHARE, 1)) if has_many_rows else 1
                share = _XLA_PRODUCT / threads
            ours, theirs = ours + cost, theirs + _XLA_KERNEL + share * cost
        return theirs < ours


class NativeHeld:
    def __init__(self, functions: Functions, state: list[np.ndarray]) -> None:
        self._functions, self._state = functions, state

    def read(self) -> State:
        functions = self._functions
        leaves = [x.transpose(np.argsort(order)).copy() for x, order in zip(self._state, functions.orders, strict=True)]
        return functions.program.logical(functions.tree.unflatten(leaves))

    def write(self, state: State) -> None:
        leaves = jax.tree.leaves(self._functions.program.physical(state))
        for array, x, order in zip(self._state, leaves, self._functions.orders, strict=True):
            array[...] = x.transpose(order)

    def steer(self, derived: Arrays) -> None:
        for array, x in zip(self._state[len(self._state) - len(derived) :], derived, strict=True):
            array[...] = x


class NativeSolo(NativeHeld):
    """A push copies its input into arrays whose addresses the code already has, and its output out of others."""

    def __init__(self, engine: Native, state: list[np.ndarray]) -> None:
        super().__init__(engine.functions, state)
        self._flags = state[_FLAGS] if engine.can_fail else None
        self.switch(engine)

    def switch(self, engine: Any) -> None:
        self._engine: Native = engine
        self._calls = {1: self._bound(engine.step(1))}

    def _bound(self, program: Executable) -> tuple[Callable[[], None], list[np.ndarray], list[np.ndarray | None]]:
        others = allocate(program.types[len(self._state) :])
        inputs, outputs = others[: program.inputs - len(self._state)], iter(others[program.inputs - len(self._state) :])
        results = [next(outputs) if has_result else None for has_result in self._engine.has_result]
        return program.bound(self._state + others), inputs, results

    def step(self, width: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        if width not in self._calls:
            self._calls[width] = self._bound(self._engine.step(width))
        run, inputs, outputs = self._calls[width]
        for k, chunk in enumerate(chunks):
            inputs[k][...] = chunk
        run()
        return [y if y is None else y.copy() for y in outputs], 0 if self._flags is None else self._flags.item()

    def end(self, rest: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        if (program := self._engine.end()) is None:
            return self._engine.siblings("xla").solo(self.read()).end(rest, chunks)
        *results, flags = program(*self._state, *chunks, np.array(rest, np.int32))
        return results, flags.item()


class NativeBatch:
    """Each array has a row for every slot. Neighbouring slots are stepped where they lie, and others in a copy.

    A step writes only the rows of the slots that it was given, so no exception can cost another stream anything.
    """

    def __init__(self, engine: Native, slots: int) -> None:
        self._count, self._inputs = len(engine.functions.state), engine.step(1).inputs
        largest = min(engine.largest_batch(), slots)
        self._sizes = sorted({min(2**k, largest) for k in range(largest.bit_length() + 1)})
        self._rows, self._spare = (
            allocate([ArrayType((rows, *x.shape), x.dtype) for x in engine.step(1).types]) for rows in (slots, largest)
        )
        self.switch(engine)

    def switch(self, engine: Any) -> None:
        programs = {size: engine.step(1, size) for size in self._sizes}
        scratch = aligned_zeros(max(program.code.scratch_bytes for program in programs.values()))
        calls: dict[tuple[int, int | None], Callable[[], None]] = {}
        self.engine, self._programs, self._scratch, self._calls = engine, programs, scratch, calls

    def _run(self, size: int, first: int | None) -> None:
        """On the slots from `first`, or on the spare rows."""
        if (size, first) not in self._calls:
            arrays, start = (self._spare, 0) if first is None else (self._rows, first)
            rows = [x[start, ...] if size == 1 else x[start : start + size] for x in arrays]
            self._calls[size, first] = self._programs[size].bound(rows, self._scratch)
        self._calls[size, first]()

    def _advance(self, slots: list[int]) -> None:
        size = next(size for size in self._programs if size >= len(slots))
        if size == len(slots) == slots[-1] - slots[0] + 1:
            self._run(size, slots[0])
            return
        filled = np.array(slots + slots[:1] * (size - len(slots)))  # a loop need not end on made-up rows
        for rows, spare in zip(self._rows[: self._inputs], self._spare, strict=False):
            rows.take(filled, 0, spare[:size], "clip")
        self._run(size, None)
        for rows, spare in zip(self._rows, self._spare, strict=True):
            rows[filled[: len(slots)]] = spare[: len(slots)]

    def step(self, slots: Sequence[int], chunks: Sequence[Sequence[Any]]) -> tuple[Sequence[int], Results, Any]:
        index, ordered, largest = np.array(slots), sorted(slots), max(self._programs)
        for rows, column in zip(self._rows[self._count : self._inputs], zip(*chunks, strict=True), strict=True):
            rows[index] = column
        for start in range(0, len(ordered), largest):
            self._advance(ordered[start : start + largest])
        outputs = iter(self._rows[self._inputs :])
        results = [next(outputs)[index] if has_result else None for has_result in self.engine.has_result]
        return range(len(slots)), results, self._rows[_FLAGS][index] if self.engine.can_fail else None

    def held(self, slot: int) -> NativeHeld:
        return NativeHeld(self.engine.functions, [x[slot, ...] for x in self._rows[: self._count]])

    @contextlib.contextmanager
    def alone(self, slot: int) -> Iterator[NativeSolo]:
        yield NativeSolo(self.engine, [x[slot, ...] for x in self._rows[: self._count]])

    def recover(self) -> bool:
        return True
