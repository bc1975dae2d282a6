"""The XLA engine: a model's compiled steps for live use. State is packed into few buffers and updated in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pulsejax import _compat
from pulsejax._lower.program import Program, State
from pulsejax._lower.rings import MOST_PULSES
from pulsejax._lower.width import widest
from pulsejax._lower.xla.options import cpu_options
from pulsejax._runtime.batched import Batched, put, types_of
from pulsejax._runtime.engine import Batch, Engine, Results, chunk_examples
from pulsejax._runtime.limits import size_in_bytes
from pulsejax._runtime.packing import Packing
from pulsejax._runtime.planned import Planned

_BAKED_BYTES = 2**23  # weights up to this total become part of the program, smallest first


class Stepper:
    """One lowering with its weights, as functions of the packed state. Large weights are `passed` to them."""

    def __init__(self, program: Program, weights: Sequence[Any], packing: Packing) -> None:
        self.program, self._weights, self._packing = program, weights, packing
        sizes = np.array([x.nbytes for x in weights], np.int64)
        order = np.argsort(sizes, kind="stable")
        self._passed = sorted(order[np.cumsum(sizes[order]) > _BAKED_BYTES].tolist())
        self.passed = [weights[k] for k in self._passed]

    def _all_weights(self, passed: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._passed, passed, strict=True))
        return [given.get(k, x) for k, x in enumerate(self._weights)]

    def step(
        self, width: int, passed: Sequence[Any], packed: Sequence[Any], *chunks: Any, active: Any = None
    ) -> tuple[Any, Any, Any]:
        """The new state, the outputs, and the flags if the data can set any."""
        state, weights = self._packing.unpack_physical(packed), self._all_weights(passed)
        state, results = self.program.step(weights, state, chunks, width, guarded=False, on_rings=True, active=active)
        can_fail = bool(self.program.plan.step(self.program.plan.tick()).checks)
        return self._packing.pack_physical(state), results, state.flags if can_fail else None

    def end(self, passed: Sequence[Any], packed: Sequence[Any], rest: Any, *chunks: Any) -> tuple[Any, Any]:
        state = self._packing.unpack(packed)
        state, results = self.program.end(self._all_weights(passed), state, chunks, rest, guarded=False)
        return results, state.flags

    def options(self, width: int = 1, batch: int = 1) -> dict[str, Any]:
        program = self.program
        return cpu_options(program.lowered(program.plan.tick(width)), batch) if program.platform == "cpu" else {}


class Compiled(Engine):
    name = "xla"

    def __init__(
        self,
        planned: Planned,
        program: Program,
        weights: Sequence[Any],
        originals: Sequence[Any],
        siblings: Callable[[str], Engine],
    ) -> None:
        super().__init__(planned, originals, siblings)
        self.platform = program.platform
        example = jax.eval_shape(program.init, weights)
        self.packing = Packing(program, example)
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), example)
        self.first = jax.tree.map(np.asarray, jax.jit(program.init)(weights)) if planned.plan.lead_in else zeros
        self.initial: list[np.ndarray] = self.packing.pack(self.first)
        self.devices = [_compat.inline_cpu_device()] if program.platform == "cpu" else list(jnp.zeros(()).devices())
        self._sharding = NamedSharding(Mesh(np.array(self.devices), ("shard",)), PartitionSpec())
        self.stepper = Stepper(program, weights, self.packing)
        self.passed = put(self.stepper.passed, self._sharding)
        self.backlog_width = min(widest(planned.plan), MOST_PULSES)
        self.state_bytes, self.weight_bytes = size_in_bytes(self.initial), size_in_bytes(self.passed)

    @property
    def bulk(self) -> Stepper:
        """The lowering for batches with many rows."""

        def make() -> Stepper:
            program = self.planned.program(self.stepper.program.platform, True)
            return Stepper(program, program.prepare(self.originals), self.packing)

        return self.once("bulk", make) if self.stepper.program.has_panels else self.stepper

    def place(self, packed: Sequence[np.ndarray]) -> list[Any]:
        with self.planned.settings.live():
            return jax.device_put([np.array(x, order="C") for x in packed], self._sharding, may_alias=False)

    def _compile(self, fn: Callable[..., Any], width: int, *examples: Any, donated: Any = ()) -> Callable[..., Any]:
        jitted = jax.jit(fn, in_shardings=self._sharding, out_shardings=self._sharding, donate_argnums=donated)
        return jitted.lower(*types_of((self.passed, self.initial, *examples))).compile(self.stepper.options(width))

    def step(self, width: int) -> Callable[..., Any]:
        return self._made.get(width) or self.once(width, lambda: self._compile_step(width))

    def _compile_step(self, width: int) -> Callable[..., Any]:
        step = functools.partial(self.stepper.step, width)
        return self._compile(step, width, *chunk_examples(self.planned, width), donated=1)

    def end(self) -> Callable[..., Any]:
        return self.once(
            "end", lambda: self._compile(self.stepper.end, 1, np.int32(0), *chunk_examples(self.planned, 1))
        )

    def solo(self, state: State) -> "CompiledSolo":
        return CompiledSolo(self, state)

    def batch(self, slots: int, devices: Sequence[Any]) -> Batch:
        return Batched(self, slots, devices)


class CompiledSolo:
    def __init__(self, compiled: Compiled, state: State) -> None:
        self._compiled, self._settings = compiled, compiled.planned.settings
        self._packed = compiled.place(compiled.initial if state is compiled.first else compiled.packing.pack(state))
        self._only_summaries = all(out.axis is None for out in compiled.planned.outputs)

    def step(self, width: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        if self._settings.suit_a_step():
            return self._step(width, chunks)
        with self._settings.live():
            return self._step(width, chunks)

    def _step(self, width: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        self._packed, results, flags = self._compiled.step(width)(self._compiled.passed, self._packed, *chunks)
        if self._only_summaries:  # no output to wait for, and the caller may reuse its buffer
            self._packed[0].block_until_ready()
        return [y if y is None else np.array(y) for y in results], 0 if flags is None else int(np.asarray(flags))

    def end(self, rest: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        with self._settings.live():
            results, flags = self._compiled.end()(self._compiled.passed, self._packed, np.int32(rest), *chunks)
            return [np.array(y) for y in results], int(flags)

    def read(self) -> State:
        with self._settings.live():
            return self._compiled.packing.unpack([np.array(x) for x in self._packed])
