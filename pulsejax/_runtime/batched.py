"""The device's side of a pool: one row of state for each slot, stepped in compact batches."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pulsejax import _compat
from pulsejax._define.arrays import Array, along, where
from pulsejax._lower.program import State
from pulsejax._runtime.compiled import Compiled, types_of
from pulsejax._runtime.engine import Solo, chunk_examples

_ROWS, _SHARED = PartitionSpec("shard"), PartitionSpec()
_SMALLEST_BULK = 4


class Xla(Compiled):
    def batch(self, slots: int, devices: Sequence[Any]) -> "Batched":
        return Batched(self, slots, devices)


class Batched:
    """Slot `s` is row `s // shards` of shard `s % shards`. No shard ever talks to another.

    A program is given the state to overwrite, so all rows would be lost if its result were dropped. Python raises
    KeyboardInterrupt only between its own instructions, so `_update` runs none from the call until the result is
    stored. JAX itself runs Python in a program's first call, and around callbacks. The first call is therefore made
    here, before any stream is open, and where that cannot be the program is given a copy.
    """

    def __init__(self, compiled: Compiled, slots: int, devices: Sequence[Any]) -> None:
        self.engine, self.shards = compiled, len(devices)
        self._rows = -(-slots // self.shards)
        self._mesh = Mesh(np.array(devices), ("shard",))
        self._latest: collections.deque[Any] = collections.deque(
            maxlen=1
        )  # the last result, which begins with the state
        self._direct: dict[Any, Callable[..., Any]] = {}
        self.clear()
        sizes = sorted({min(2**k, self._rows) for k in range(self._rows.bit_length() + 1)})
        self._steppers = {size: compiled.bulk if size >= _SMALLEST_BULK else compiled.stepper for size in sizes}
        self.switch(compiled)
        self._steps = {size: self._compile_step(size) for size in sizes}
        index, rows = self._index([], 1)[0], self._spread_row(compiled.initial)
        self._get = self._compile("get", _gather, (_ROWS, _ROWS), (self.state, index))
        self._setters = {}  # by how many of the last buffers they write
        for count in {len(rows), len(compiled.packing.derived)} - {0}:
            examples = self.state, index, rows[-count:]
            self._setters[count] = self._compile(("set", count), _set_last, (_ROWS,) * 3, examples, donated=0)
            self._first_call(self._setters[count], self.state, *self._spread(examples[1:]))
        if compiled.planned.takes_any_input:
            for size, step in self._steps.items():
                no_rows = self._spread((self._index([], size)[0], self._blank_chunks(size)))
                self._first_call(step, self.state, self._passed[size], *no_rows)

    def switch(self, engine: Any) -> None:
        sharding = NamedSharding(self._mesh, _SHARED)
        passed = {size: engine.passed_to(stepper, sharding) for size, stepper in self._steppers.items()}
        self.engine, self._passed = engine, passed

    @property
    def state(self) -> list[Any]:
        return self._latest[0][0]

    def recover(self) -> bool:
        is_lost = any(x.is_deleted() for x in self.state)  # the device failed while it held the state
        if is_lost:
            self.clear()
        return not is_lost

    def clear(self) -> None:
        blank = [np.zeros((self.shards * self._rows, *x.shape), x.dtype) for x in self.engine.initial]
        self._latest.append((jax.device_put(blank, NamedSharding(self._mesh, _ROWS), may_alias=False),))

    def _first_call(self, program: Any, state: Any, *args: Any) -> None:
        self._latest.append(jax.block_until_ready(program(state, *args)))
        if program in self._setters.values() or not self.engine.planned.callbacks:
            self._direct[program] = _compat.direct_call(program)

    def _update(self, program: Any, *args: Any) -> Any:
        if direct := self._direct.get(program):
            self._latest.extend(itertools.starmap(direct, [(self.state, *args)]))
        else:
            self._first_call(program, jax.device_put(self.state, may_alias=False), *args)
        return self._latest[0]

    def _compile(
        self, name: Any, fn: Callable[..., Any], specs: Any, examples: Any, donated: Any = (), options: Any = None
    ) -> Any:
        def make() -> Any:
            sharded = jax.shard_map(fn, mesh=self._mesh, in_specs=specs, out_specs=_ROWS, check_vma=False)
            shardings = [NamedSharding(self._mesh, spec) for spec in specs]
            jitted = jax.jit(sharded, in_shardings=shardings, donate_argnums=donated)
            return jitted.lower(*types_of(examples)).compile(options)

        return self.engine.shared((name, self._rows, self._mesh), make)

    def _spread(self, arrays: Any) -> Any:
        return arrays if self.shards == 1 else jax.device_put(arrays, NamedSharding(self._mesh, _ROWS))

    def _compile_step(self, size: int) -> Any:
        stepper, count, most = self._steppers[size], len(self.engine.packing.changing), self._rows
        in_place = size == most  # a batch of every row needs no compacting

        def step(state: Any, passed: Any, index: Any, chunks: Any) -> Any:
            def advance(row: Any, is_active: Any, *chunks: Any) -> Any:
                return stepper.step(1, passed, row, *chunks, active=is_active)

            given = state if in_place else _gather(state, index), index < most, *chunks
            if size == 1:
                rows, *rest = jax.tree.map(lambda x: x[None], advance(*jax.tree.map(lambda x: x[0], given)))
            else:
                rows, *rest = jax.vmap(advance)(*given)
            if in_place:
                changed = [where(along(index < size, 0, new), new, old) for new, old in zip(rows, state, strict=False)]
            else:
                changed = _scatter(state[:count], index, rows)
            return changed + state[count:], *rest

        examples = self.state, self._passed[size], self._index([], size)[0], self._blank_chunks(size)
        options = stepper.options(batch=size) if self._mesh.devices[0].platform == "cpu" else None
        return self._compile(size, step, (_ROWS, _SHARED, _ROWS, _ROWS), examples, 0, options)

    def _blank_chunks(self, size: int) -> list[np.ndarray]:
        return [np.zeros((self.shards * size, *x.shape), x.dtype) for x in chunk_examples(self.engine.planned, 1)]

    def _index(self, slots: Sequence[int], size: int) -> tuple[np.ndarray, list[int]]:
        """Each shard's rows for these slots, padded with a row that does not exist; and where each slot went."""
        index, filled, places = np.full(self.shards * size, self._rows, np.int32), [0] * self.shards, []
        for slot in slots:
            row, shard = divmod(slot, self.shards)
            places.append(shard * size + (row if size == self._rows else filled[shard]))
            index[places[-1]], filled[shard] = row, filled[shard] + 1
        return index, places

    def step(self, slots: Sequence[int], chunks: Sequence[Sequence[Any]]) -> tuple[list[int], list[Any], Any]:
        busiest = len(slots) if self.shards == 1 else np.bincount(np.asarray(slots) % self.shards).max()
        size = next(size for size in self._steps if size >= busiest)
        (index, places), batch = self._index(slots, size), self._blank_chunks(size)
        for stacked, column in zip(batch, zip(*chunks, strict=True), strict=True):
            stacked[places] = column
        _, results, flags = self._update(self._steps[size], self._passed[size], *self._spread((index, batch)))
        return places, [y if y is None else np.array(y) for y in results], flags if flags is None else np.asarray(flags)

    def read(self, slot: int) -> State:
        index, (place,) = self._index([slot], 1)
        rows = self._get(self.state, self._spread(index))
        return self.engine.packing.unpack([np.array(np.asarray(x)[place]) for x in rows])

    def write_last(self, slot: int, packed: Sequence[np.ndarray]) -> None:
        self._update(self._setters[len(packed)], *self._spread((self._index([slot], 1)[0], self._spread_row(packed))))

    def held(self, slot: int) -> "Row":
        return Row(self, slot)

    @contextlib.contextmanager
    def alone(self, slot: int) -> Iterator[Solo]:
        solo = self.engine.solo(self.read(slot))
        yield solo
        self.held(slot).write(solo.read())

    def _spread_row(self, packed: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.broadcast_to(x, (self.shards, *x.shape)) for x in packed]


class Row(NamedTuple):
    batched: Batched
    slot: int

    def read(self) -> State:
        return self.batched.read(self.slot)

    def write(self, state: State) -> None:
        self.batched.write_last(self.slot, self.batched.engine.packing.pack(state))

    def steer(self, derived: Sequence[np.ndarray]) -> None:
        self.batched.write_last(self.slot, self.batched.engine.packing.derived.pack(derived))


def _gather(state: Sequence[Array], index: Any) -> list[Any]:
    return [jnp.take(x, index, axis=0, mode="clip") for x in state]


def _set_last(state: list[Array], index: Any, rows: Sequence[Array]) -> tuple[list[Any]]:
    return (state[: -len(rows)] + _scatter(state[-len(rows) :], index, rows),)


def _scatter(state: Sequence[Any], index: Any, rows: Sequence[Array]) -> list[Any]:
    return [x.at[index].set(new, mode="drop") for x, new in zip(state, rows, strict=True)]
