"""A model's compiled steps for live use. State is packed into few buffers and updated in place."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._lower.program import Program, State
from pulsejax._lower.width import widest
from pulsejax._runtime.fingerprint import fingerprint
from pulsejax._runtime.ledger import Ledger
from pulsejax._runtime.planned import Planned

_PACKED_BYTES = 2**14  # a larger buffer costs more to copy than to pass
_BAKED_BYTES = 2**23  # weights up to this total become part of the program, smallest first
_BACKLOG_WIDTH = 16


class Packing:
    """Every argument of a call costs time, so small buffers of one dtype travel as one."""

    def __init__(self, example: State) -> None:
        self._leaves, self._tree = jax.tree.flatten(example)
        groups: dict[Any, list[int]] = {}
        for k, x in enumerate(self._leaves):
            groups.setdefault(x.dtype if x.size * x.dtype.itemsize <= _PACKED_BYTES else k, []).append(k)
        self._groups = list(groups.values())

    def pack(self, state: State, xp: Any = jnp) -> list[Any]:
        leaves = jax.tree.leaves(state)
        return [
            leaves[ks[0]] if len(ks) == 1 else xp.concatenate([xp.ravel(leaves[k]) for k in ks]) for ks in self._groups
        ]

    def unpack(self, packed: Sequence[Any]) -> State:
        leaves = list(self._leaves)
        for ks, buffer in zip(self._groups, packed, strict=True):
            start = 0
            for k in ks:
                shape = leaves[k].shape
                leaves[k] = buffer if len(ks) == 1 else buffer[start : start + math.prod(shape)].reshape(shape)
                start += math.prod(shape)
        return jax.tree.unflatten(self._tree, leaves)


class Compiled:
    """A step takes `(passed, packed, *chunks)`. It gives the new state, the outputs, and the flags if data sets any."""

    def __init__(self, planned: Planned, program: Program, weights: Sequence[Any], originals: Sequence[Any]) -> None:
        self.planned, self.program, self.weights, self.originals = planned, program, weights, originals
        sizes = np.array([x.nbytes for x in weights], np.int64)
        order = np.argsort(sizes, kind="stable")
        baked = set(order[np.cumsum(sizes[order]) <= _BAKED_BYTES].tolist())
        self._passed = [k for k in range(len(weights)) if k not in baked]
        self.passed = [weights[k] for k in self._passed]
        self.packing = Packing(jax.eval_shape(program.init, weights))
        first = jax.jit(program.init)(weights) if planned.plan.lead_in else self._zero_state()
        self.initial: list[np.ndarray] = self.packing.pack(jax.tree.map(np.asarray, first), np)
        self.backlog_width = min(widest(planned.plan), _BACKLOG_WIDTH)
        self.devices = list(jnp.zeros(()).devices())
        self.step = functools.cache(self._step)

    def _zero_state(self) -> State:
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(self.program.init, self.weights))

    def _all_weights(self, passed: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._passed, passed, strict=True))
        return [given.get(k, x) for k, x in enumerate(self.weights)]

    def advance(
        self, width: int, batch: int, passed: Sequence[Any], packed: Sequence[Any], *chunks: Any
    ) -> tuple[Any, Any, Any]:
        state, results = self.program.step(self._all_weights(passed), self.packing.unpack(packed), chunks, width, False)
        return self.packing.pack(state), results, state.flags if self.planned.plan.checks else None

    def _finish(self, passed: Sequence[Any], packed: Sequence[Any], rest: Any, *chunks: Any) -> tuple[Any, Any]:
        state, results = self.program.end(
            self._all_weights(passed), self.packing.unpack(packed), chunks, rest, 1, False
        )
        return results, state.flags

    def chunk_examples(self, width: int) -> list[np.ndarray]:
        return [
            np.zeros(port.sized(width * self.planned.plan.pulse), port.dtype) for port in self.planned.signature.ports
        ]

    def place(self, packed: Sequence[np.ndarray]) -> list[Any]:
        return [jnp.array(x) for x in packed]

    def compile(self, fn: Callable[..., Any], examples: Sequence[Any], **options: Any) -> Callable[..., Any]:
        return jax.jit(fn, **options).lower(*examples).compile()

    def _step(self, width: int) -> Callable[..., Any]:
        examples = self.passed, self.initial, *self.chunk_examples(width)
        return self.compile(functools.partial(self.advance, width, 1), examples, donate_argnums=1)

    @functools.cached_property
    def end(self) -> Callable[..., Any]:
        return self.compile(self._finish, (self.passed, self.initial, np.int32(0), *self.chunk_examples(1)))

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        return fingerprint(self.planned, self.originals)

    def close(self, ledger: Ledger, packed: Sequence[Any]) -> Any:
        """The rest of a stream's output. Nothing has changed if this raises."""
        self.planned.raise_for(ledger.flags)
        self.planned.check_length(ledger.stepped + ledger.waiting, ended=True)
        if ledger.is_short:
            return ledger.emit_offline(self.originals)
        results, flags = self.end(self.passed, packed, np.int32(ledger.waiting), *ledger.last_pulse())
        self.planned.raise_for(int(flags))
        return ledger.emit_end(results)
