"""A model's compiled steps for live use. State is packed into few buffers and updated in place."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pulsejax import _compat
from pulsejax._errors import PulsifyError
from pulsejax._lower.program import Program
from pulsejax._lower.rings import MOST_PULSES
from pulsejax._lower.width import widest
from pulsejax._lower.xla.options import cpu_options
from pulsejax._runtime.ledger import Ledger
from pulsejax._runtime.packing import Packing
from pulsejax._runtime.planned import Planned

_BAKED_BYTES = 2**23  # weights up to this total become part of the program, smallest first

Made = TypeVar("Made")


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


def put(arrays: Sequence[Any], sharding: Any) -> list[Any]:
    """Weights on other devices. Between CPU devices NumPy's view shares their memory."""
    on_cpu = all(device.platform == "cpu" for device in sharding.device_set)
    plain = [np.asarray(x) if on_cpu and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) else x for x in arrays]
    return jax.device_put(plain, sharding)


class Compiled:
    def __init__(self, planned: Planned, program: Program, weights: Sequence[Any], originals: Sequence[Any]) -> None:
        if keys := [x for x in planned.plan.outputs if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)]:
            raise PulsifyError(
                f"an output has dtype {keys[0].dtype}, but a live stream returns NumPy arrays.",
                lines=[keys[0].line],
                advice="Return jax.random.key_data(key), or leave the key out.",
            )
        self.planned, self.originals = planned, originals
        self._made: dict[Hashable, Any] = {}
        example = jax.eval_shape(program.init, weights)
        self.packing = Packing(program, example)
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), example)
        first = jax.tree.map(np.asarray, jax.jit(program.init)(weights)) if planned.plan.lead_in else zeros
        self.initial: list[np.ndarray] = self.packing.pack(first)
        self.devices = [_compat.inline_cpu_device()] if program.platform == "cpu" else list(jnp.zeros(()).devices())
        self._sharding = NamedSharding(Mesh(np.array(self.devices), ("shard",)), PartitionSpec())
        self.solo = Stepper(program, weights, self.packing)
        self.passed = put(self.solo.passed, self._sharding)
        self.backlog_width = min(widest(planned.plan), MOST_PULSES)

    def once(self, name: Hashable, make: Callable[[], Made]) -> Made:
        """What takes long to make is made by the first thread that asks, under the model's own settings."""
        if name not in self._made:
            with self.planned.compiling, self.planned.settings.live():
                if name not in self._made:
                    self._made[name] = make()
        return self._made[name]

    @property
    def bulk(self) -> Stepper:
        """The lowering for batches with many rows."""

        def make() -> Stepper:
            program = self.planned.program(self.solo.program.platform, True)
            return Stepper(program, program.prepare(self.originals), self.packing)

        return self.once("bulk", make) if self.solo.program.has_panels else self.solo

    def chunk_examples(self, width: int) -> list[np.ndarray]:
        length = width * self.planned.plan.pulse
        return [np.zeros(port.sized(length), port.dtype) for port in self.planned.signature.ports]

    def place(self, packed: Sequence[np.ndarray]) -> list[Any]:
        with self.planned.settings.live():
            return jax.device_put([np.array(x, order="C") for x in packed], self._sharding, may_alias=False)

    def _compile(self, fn: Callable[..., Any], width: int, *examples: Any, donated: Any = ()) -> Callable[..., Any]:
        jitted = jax.jit(fn, in_shardings=self._sharding, out_shardings=self._sharding, donate_argnums=donated)
        return jitted.lower(*types_of((self.passed, self.initial, *examples))).compile(self.solo.options(width))

    def step(self, width: int) -> Callable[..., Any]:
        step = functools.partial(self.solo.step, width)
        return self.once(width, lambda: self._compile(step, width, *self.chunk_examples(width), donated=1))

    def end(self) -> Callable[..., Any]:
        return self.once("end", lambda: self._compile(self.solo.end, 1, np.int32(0), *self.chunk_examples(1)))

    def close(self, ledger: Ledger, packed: Sequence[Any]) -> Any:
        """The rest of the output of a stream that may end here. It changes nothing."""
        with self.planned.settings.live():
            if ledger.is_short:
                with self.planned.settings.kept():
                    return ledger.emit_offline(self.originals)
            results, flags = self.end()(self.passed, packed, np.int32(ledger.waiting), *ledger.last_pulse())
            self.planned.raise_for(int(flags))
            return ledger.emit_end(results)


def types_of(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
