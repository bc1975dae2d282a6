"""The XLA engine: a model's compiled steps for live use. State is packed into few buffers and updated in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pulsejax import _compat
from pulsejax._define.arrays import Array
from pulsejax._lower.program import Program, State
from pulsejax._lower.rings import MOST_PULSES
from pulsejax._lower.width import widest
from pulsejax._lower.xla.options import cpu_options
from pulsejax._runtime.binding import Binding
from pulsejax._runtime.engine import Engine, Results, chunk_examples
from pulsejax._runtime.limits import size_in_bytes
from pulsejax._runtime.packing import Bundle, Packing

_BAKED_BYTES = 2**23  # constants up to this total become part of the program, smallest first


class Stepper:
    """One lowering, as functions of the packed state and of the weights that are `passed`. Models share it."""

    def __init__(self, program: Program, weights: Sequence[Array], packing: Packing) -> None:
        self.program, self._packing, self._baked = program, packing, {}
        room = _BAKED_BYTES
        for k in sorted(program.fixed_weights(), key=lambda k: weights[k].nbytes):
            if (room := room - weights[k].nbytes) >= 0:
                self._baked[k] = weights[k]
        self._passed = [k for k in range(len(weights)) if k not in self._baked]
        self._bundle = Bundle([weights[k] for k in self._passed])

    def passed(self, weights: Sequence[Array]) -> list[Any]:
        return self._bundle.pack([weights[k] for k in self._passed])

    def _weights(self, passed: Sequence[Array]) -> list[Any]:
        weights = self._baked | dict(zip(self._passed, self._bundle.unpack(passed), strict=True))
        return [weights[k] for k in sorted(weights)]

    def init(self, passed: Sequence[Array], derived: Sequence[Array]) -> State:
        return self.program.init(self._weights(passed), derived)

    def step(
        self, width: int, passed: Sequence[Array], packed: Sequence[Array], *chunks: Any, active: Any = None
    ) -> tuple[list[Any], Any, Any]:
        """The buffers that change, the outputs, and the flags if the data can set any."""
        state, weights = self._packing.unpack_physical(packed), self._weights(passed)
        state, results = self.program.step(weights, state, chunks, width, guarded=False, on_rings=True, active=active)
        can_fail = bool(self.program.plan.step(self.program.plan.tick()).checks)
        return self._packing.pack_changing(state), results, state.flags if can_fail else None

    def end(self, passed: Sequence[Array], packed: Sequence[Array], rest: Any, *chunks: Any) -> tuple[Any, Any]:
        state = self._packing.unpack(packed)
        state, results = self.program.end(self._weights(passed), state, chunks, rest, guarded=False)
        return results, state.flags

    def options(self, width: int = 1, batch: int = 1) -> dict[str, Any]:
        program = self.program
        return cpu_options(program.lowered(program.plan.tick(width)), batch) if program.platform == "cpu" else {}


class Compiled(Engine):
    """All of the engine but its pools."""

    name = "xla"

    def __init__(self, binding: Binding, siblings: Callable[[str], Engine]) -> None:
        super().__init__(binding, siblings)
        planned, program = binding.planned, binding.program
        self.platform = program.platform
        self.packing = self.shared("packing", lambda: Packing(program, planned.state_types))
        self.stepper = self.shared("stepper", lambda: Stepper(program, binding.weights(), self.packing))
        self.devices = [_compat.inline_cpu_device()] if program.platform == "cpu" else list(jnp.zeros(()).devices())
        self.sharding = NamedSharding(Mesh(np.array(self.devices), ("shard",)), PartitionSpec())
        self.passed = self.passed_to(self.stepper, self.sharding)
        self.first = self.start(self.derive(binding.defaults))
        self.initial: list[np.ndarray] = self.packing.pack(self.first)
        self.backlog_width = min(widest(planned.plan), MOST_PULSES)
        self.state_bytes = size_in_bytes(self.initial)
        self.weight_bytes = size_in_bytes(self.passed)

    def shared(self, name: Any, make: Callable[[], Any]) -> Any:
        return self.planned.shared.once((self.platform, name), make)

    @property
    def bulk(self) -> Stepper:
        """The lowering for batches with many rows."""
        if not self.stepper.program.has_panels:
            return self.stepper
        program = self.planned.program(self.platform, True)
        return self.shared("bulk", lambda: Stepper(program, self._prepared(program), self.packing))

    def _prepared(self, program: Program) -> Sequence[Any]:
        if program is self.binding.program:
            return self.binding.weights()
        return self.once(program, lambda: program.prepare(self.originals))

    def passed_to(self, stepper: Stepper, sharding: NamedSharding) -> list[Any]:
        return self.once((stepper, sharding), lambda: put(stepper.passed(self._prepared(stepper.program)), sharding))

    def follow(self, other: Engine) -> None:
        for key in other.made():
            if isinstance(key, tuple):
                self.passed_to(*key)

    def place(self, packed: Sequence[np.ndarray]) -> list[Any]:
        with self.planned.settings.live():
            return jax.device_put([np.array(x, order="C") for x in packed], self.sharding, may_alias=False)

    def _compile(self, fn: Callable[..., Any], width: int, *examples: Any, donated: Any = ()) -> Callable[..., Any]:
        jitted = jax.jit(fn, in_shardings=self.sharding, out_shardings=self.sharding, donate_argnums=donated)
        return jitted.lower(*types_of((self.passed, *examples))).compile(self.stepper.options(width))

    def lead_in(self, derived: tuple[np.ndarray, ...]) -> State:
        init = self.shared("init", lambda: self._compile(self.stepper.init, 1, derived))
        with self.planned.settings.live():
            return jax.tree.map(np.asarray, init(self.passed, derived))

    def step(self, width: int) -> Callable[..., Any]:
        return self.shared(width, lambda: self._compile_step(width))

    def _compile_step(self, width: int) -> Callable[..., Any]:
        def step(passed: Any, packed: list[Array], *chunks: Any) -> tuple[list[Any], Any, Any]:
            changed, results, flags = self.stepper.step(width, passed, packed, *chunks)
            return changed + packed[len(changed) :], results, flags

        return self._compile(step, width, self.initial, *chunk_examples(self.planned, width), donated=1)

    def end(self) -> Callable[..., Any]:
        chunks = functools.partial(chunk_examples, self.planned, 1)
        return self.shared("end", lambda: self._compile(self.stepper.end, 1, self.initial, np.int32(0), *chunks()))

    def prepare(self) -> None:
        super().prepare()
        self.end()

    def solo(self, state: State) -> "CompiledSolo":
        return CompiledSolo(self, state)


class CompiledSolo:
    def __init__(self, compiled: Compiled, state: State) -> None:
        self._compiled, self._settings = compiled, compiled.planned.settings
        self._only_summaries = all(out.axis is None for out in compiled.planned.outputs)
        self._step_of = functools.cache(compiled.step)
        self._packed: list[Any] = []
        self.write(state)

    def step(self, width: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        if self._settings.suit_a_step():
            return self._step(width, chunks)
        with self._settings.live():
            return self._step(width, chunks)

    def _step(self, width: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        self._packed, results, flags = self._step_of(width)(self._compiled.passed, self._packed, *chunks)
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

    def write(self, state: State) -> None:
        compiled = self._compiled
        self._packed = compiled.place(compiled.initial if state is compiled.first else compiled.packing.pack(state))

    def steer(self, derived: Sequence[np.ndarray]) -> None:
        packing = self._compiled.packing
        self._packed = self._packed[: len(packing.changing)] + self._compiled.place(packing.derived.pack(derived))

    def switch(self, engine: Any) -> None:
        self._compiled, self._step_of = engine, functools.cache(engine.step)


def put(arrays: Sequence[Array], sharding: Any) -> list[Any]:
    """Weights on other devices. Between CPU devices NumPy's view shares their memory."""
    on_cpu = all(device.platform == "cpu" for device in sharding.device_set)
    plain = [np.asarray(x) if on_cpu and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) else x for x in arrays]
    return jax.device_put(plain, sharding)


def types_of(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
