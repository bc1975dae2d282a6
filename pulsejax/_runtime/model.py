"""A function bound to its weights."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._define.arrays import Array, along, where
from pulsejax._errors import PulsifyError
from pulsejax._explain import report
from pulsejax._ir.steps import Flag
from pulsejax._lower.program import Program, State
from pulsejax._runtime import archive, limits, saved
from pulsejax._runtime.binding import Binding
from pulsejax._runtime.engine import Engine
from pulsejax._runtime.engines import Engines, obstacle
from pulsejax._runtime.exports import for_jax
from pulsejax._runtime.planned import Planned
from pulsejax._runtime.pool import Pool
from pulsejax._runtime.progress import waiting
from pulsejax._runtime.stream import Stream


def _prepared(planned: Planned, program: Program, originals: Sequence[Array]) -> list[Array]:
    """The caller may be under jit, but the result outlives that."""
    with planned.compiling, jax.core.eval_context(), planned.settings.as_bound():
        return program.prepare(originals)


def _are_traced(weights: Sequence[Array]) -> bool:
    placed = jax.device_put(np.zeros((), np.int32))  # under jit even this is traced, whatever the weights are
    return any(isinstance(x, jax.core.Tracer) for x in (placed, *weights))


@jax.tree_util.register_pytree_node_class
class Model:
    """What `pulsed.bind` returns. It is a pytree whose leaves, the prepared weights, are private.

    Properties that are per output mirror the function's result, with None for an output that has no time axis.
    """

    def __init__(
        self,
        planned: Planned,
        program: Program,
        weights: Callable[[], list[Array]],
        originals: Sequence[Array],
        shared: Sequence[Array],
    ) -> None:
        self._planned, self._program = planned, program
        self._prepared, self._originals, self._shared = weights, list(originals), list(shared)
        self._live: Engines | None = None

    @classmethod
    def _of(cls, planned: Planned, originals: Sequence[Array]) -> Model:
        """The weights are laid out for XLA only when it needs them: the native engine has its own copy."""
        program = planned.program(jax.default_backend())
        weights: Callable[[], list[Array]] = functools.cache(functools.partial(_prepared, planned, program, originals))
        if _are_traced(originals) or not planned.settings.mesh.empty:
            weights = program.prepare(originals).copy
        return cls(planned, program, weights, originals, planned.shared_constants(originals))

    @property
    def _weights(self) -> list[Array]:
        return self._prepared()

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Planned, Program]]:
        return (self._weights, self._originals, self._shared), (self._planned, self._program)

    @classmethod
    def tree_unflatten(cls, static: tuple[Planned, Program], leaves: Sequence[Any]) -> Model:
        weights, originals, shared = leaves
        return cls(*static, weights.copy, originals, shared)

    def __repr__(self) -> str:
        return f"Model(pulse={self._planned.plan.pulse * self._planned.unit}, delay={self.delay})"

    def __copy__(self) -> Model:
        return self  # nothing in it changes

    def __deepcopy__(self, memo: object) -> Model:
        return self

    def __reduce__(self) -> NoReturn:
        raise PulsifyError("a model cannot be pickled. Bind the function again in the other process, or use export.")

    @property
    def out_axes(self) -> Any:
        """Per output: its time axis."""
        return self._planned.per_output(lambda out: out.axis)

    @property
    def out_pulse(self) -> Any:
        """Per output: its frames per step."""
        return self._planned.per_output(lambda out: out.rate)

    @property
    def delay(self) -> Any:
        """Per output: the leading frames of the joined steps to drop."""
        return self._planned.per_output(lambda out: out.delay)

    def out_length(self, length: Any) -> Any:
        """Per output: its real frames for `length` input frames, which may be traced."""
        return self._planned.per_output(
            lambda out: out.length(length // self._planned.unit + self._planned.signature.blank)
        )

    @property
    def min_length(self) -> int:
        """Below this length the function takes another path offline, and `end` sets `Flag.TOO_SHORT`."""
        return self._planned.min_length

    @property
    def max_length(self) -> int | None:
        """The most frames that a stream may have, or None if it may run for ever."""
        return self._planned.max_length

    def init(self, controls: Mapping[str, Any] | None = None) -> State:
        """The state of a new stream. A control that is not among `controls` has the value that `bind` was given."""
        with self._as_bound():
            own = self._planned.signature.controls
            pairs = zip(own.leaves, self._planned.signature.control_places, strict=True)
            return self._first(
                own.changed([jnp.asarray(self._originals[k], x.dtype) for x, k in pairs], controls, False)
            )

    def _first(self, controls: tuple[Any, ...]) -> State:
        return self._program.init(self._weights, self._derive(controls))._replace(controls=controls)

    def _derive(self, controls: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._planned.derive(self._shared, controls) if self._planned.plan.controls.derived else ()

    def update(self, state: State, /, **controls: Any) -> State:
        """The same history, with other values of some controls from the next step on. Pure."""
        with self._as_bound():
            values = self._planned.signature.controls.changed(self._checked(state).controls, controls, on_host=False)
            if not self._planned.plan.lead_in:
                return state._replace(controls=values, derived=self._derive(values))
            first = self._first(values)  # frames that come before the input are made again, if none has been given out
            buffers = jax.tree.map(functools.partial(where, state.clock == 0), first.buffers, state.buffers)
            return state._replace(buffers=buffers, controls=values, derived=first.derived)

    def step(self, state: State, *chunks: Any) -> tuple[State, Any]:
        """Take one pulse of each streamed argument, or any whole number of pulses at once. Pure.

        Under `lead`, a stream's first chunk has that many frames, plus any whole pulses.
        """
        with self._as_bound():
            arrays, length = self._accept(chunks)
            state, arrays, blank = self._with_lead(self._checked(state), arrays, length)
            state, results = self._program.step(self._weights, state, arrays, self._pulses(blank + length))
            return state, self._listed(results)

    def end(self, state: State, *chunks: Any, length: Any, return_state: bool = False) -> Any:
        """Take a last pulse, of which `length` frames are real, and flush the tail. Pure; `length` may be traced.

        With `return_state` the result is `(state, outputs)`, so that the flags which the end sets can be read.
        """
        with self._as_bound():
            arrays, size = self._accept(chunks)
            rest = self._rest(length, size)
            state, arrays, blank = self._with_lead(self._checked(state), arrays, size)
            rest = rest + blank * (rest >= 0) if blank else rest
            state, results = self._program.end(self._weights, state, arrays, rest, self._pulses(blank + size))
            return (state, self._listed(results)) if return_state else self._listed(results)

    def check(self, state: State) -> None:
        """Raise `PulsifyError` if a flag is set in `state`, or in any row of a batch of states."""
        self._planned.raise_for(int(np.bitwise_or.reduce(np.ravel(state.flags))))

    def hold(self, state: State, earlier: State, rows: Any) -> State:
        """A batch of states, in which the `rows` (a boolean mask) stay as they were `earlier`. Pure."""
        return jax.tree.map(lambda new, old: where(along(jnp.asarray(rows), 0, new), old, new), state, earlier)

    def reset(self, state: State, rows: Any) -> State:
        """A batch of states, in which the `rows` (a boolean mask) start a new stream. Pure."""
        return self.hold(state, self.init(), rows)

    @waiting()
    def stream(
        self, resume: archive.Path | None = None, engine: str = "auto", controls: Mapping[str, Any] | None = None
    ) -> Stream:
        """A live stream, already compiled: a new one, or the one that `Stream.save` wrote to `resume`.

        `engine` is "native", "xla", or "auto" for the faster of those that can run this model.
        """
        chosen = self._engines.choose(engine)
        return Stream(chosen, saved.steered(chosen, saved.start(chosen, resume), controls))

    @waiting()
    def pool(self, size: int, mesh: jax.sharding.Mesh | None = None, engine: str = "auto") -> Pool:
        """Slots for `size` live streams, already compiled. With a `mesh` they are spread over its devices."""
        size = limits.positive("size", size, limits.MOST_SLOTS)
        return Pool(self._engines.choose(engine, size, mesh), size, mesh)

    def export(self, path: archive.Path, platform: str = "cpu") -> None:
        """Write `init`, `step`, `end`, the weights and the rates to one file that runs with JAX alone."""
        with self._planned.compiling, self._planned.settings.live():
            for_jax.export(path, self._planned, self._originals, platform)

    @waiting()
    def export_onnx(self, path: archive.Path) -> None:
        """Write one ONNX graph that takes a pulse and the state, and gives the real frames and the next state."""
        self._check_can_export("onnx", "onnx")
        from pulsejax._runtime.exports import for_onnx

        for_onnx.export(path, self._planned, self._originals)

    @waiting()
    def export_library(self, folder: archive.Path, name: str = "model", target: str | None = None) -> None:
        """Write `name.h` and `name.o`: a stream for C, which allocates nothing.

        `target` is a triple such as "aarch64-linux-gnu" or "wasm32", or None for this very processor.
        """
        self._check_can_export("llvmlite", "native")
        from pulsejax._runtime.exports import library

        library.export(folder, self._planned, self._originals, name, target)

    def _check_can_export(self, package: str, extra: str) -> None:
        if importlib.util.find_spec(package) is None:
            raise PulsifyError(f'this export needs {package}. In a clone of pulsejax, run pip install ".[{extra}]".')
        if _are_traced(self._originals):
            raise PulsifyError("a model cannot be exported under jit, grad or vmap.")

    def explain(self, sample_rate: float | None = None) -> report.Report:
        """Where delay, state and work come from. `sample_rate` is the first input's, in frames per second."""
        planned = self._planned
        paths = jax.tree.leaves_with_path(planned.out_tree.unflatten(range(len(planned.outputs))))
        inputs = [(port.name, port.unit) for port in planned.signature.ports]
        outputs = [jax.tree_util.keystr(path) for path, _ in paths]
        unsupported = obstacle(planned)
        return report.explain(planned.plan, inputs, outputs, sample_rate, unsupported, planned.signature.blank)

    @property
    def _engines(self) -> Engines:
        if _are_traced(self._originals):
            raise PulsifyError("a live stream cannot start under jit, grad or vmap. Use init, step and end there.")
        if self._planned.settings.mesh.explicit_axes:
            raise PulsifyError(
                "this model was bound under a mesh with explicit axes, but each live stream runs on one device.",
                advice="Bind it outside jax.set_mesh. model.pool(size, mesh) spreads streams over a mesh.",
            )
        if self._live is None:
            with self._planned.compiling, self._planned.settings.live():
                self._live = self._live or Engines(
                    Binding(self._planned, self._program, self._prepared, self._originals, self._shared)
                )
        return self._live

    def _get_ready(self) -> None:
        """If another model of the plan runs live, do now what a switch to this one would have to."""
        if not self._planned.engines or _are_traced(self._originals):
            return
        with self._planned.compiling:
            for engine in list(self._planned.engines):
                self._engine_after(engine)

    def _engine_after(self, engine: Engine) -> Engine:
        planned = engine.planned
        if planned is not self._planned:
            if not (planned.is_like(self._planned) and planned.suits(self._originals)):
                raise PulsifyError(
                    "the other model has another plan, so it cannot take over this history. Nothing has changed.",
                    advice="Bind the same function with the same options and shapes, and its weights as arguments.",
                )
            with planned.compiling, planned.settings.live():
                return Model._of(planned, self._originals)._engine_after(engine)
        successor = self._engines.named(engine.name)
        successor.follow(engine)
        return successor

    def _as_bound(self) -> contextlib.AbstractContextManager[None]:
        self._planned.settings.check_x64()
        self._planned.check_recalled()
        return self._planned.settings.numerics()

    def _accept(self, chunks: tuple[Any, ...]) -> tuple[list[Any], int]:
        arrays, length = self._planned.signature.accept(chunks, on_host=False)
        # A chunk can become state as it is, and the caller may write into a NumPy array again.
        return [jnp.array(x) if isinstance(x, np.ndarray) else x for x in arrays], length

    def _with_lead(self, state: State, arrays: list[Array], length: int) -> tuple[State, list[Any], int]:
        """A first chunk is told by its size, and gets the blank in front. Only the run can show that it is first."""
        signature = self._planned.signature
        if not signature.blank:
            return state, arrays, 0
        is_first = state.clock == 0
        if signature.blank % signature.pulse == 0:
            raise PulsifyError(
                "this lead is whole pulses, so a first chunk cannot be told from a later one.",
                advice="Make the pulse a multiple of length_multiple, or use model.stream().",
            )
        has_lead = (length + signature.blank) % signature.pulse == 0
        flag = jnp.where(is_first == has_lead, 0, int(Flag.BAD_LEAD)).astype(np.int32)
        if not isinstance(flag, jax.core.Tracer):
            self._planned.raise_for(int(flag))
        state = state._replace(flags=state.flags | flag)
        return (state, signature.after_blank(arrays), signature.blank) if has_lead else (state, arrays, 0)

    def _rest(self, length: Any, size: int) -> Any:
        """The real frames of a last chunk, in units."""
        unit, frames = self._planned.unit, limits.integer(length)
        if isinstance(length, jax.core.Tracer) and jnp.issubdtype(length.dtype, jnp.integer) and not length.ndim:
            return self._planned.units(length)
        if frames is None:
            raise PulsifyError(f"length must be an integer, not {limits.brief(length)}.")
        if not 0 <= frames <= size * unit or frames % unit:
            raise PulsifyError(f"length must be from 0 to {size * unit}, in steps of {unit}, not {frames}.")
        return frames // unit

    def _pulses(self, length: int) -> int:
        pulse, unit = self._planned.plan.pulse, self._planned.unit
        if length == 0 or length % pulse:
            raise PulsifyError(
                f"a chunk has {length * unit} frames, but step and end take whole pulses of {pulse * unit}.",
                advice="Pad the last pulse and give end its length, or use model.stream() for pieces of any size.",
            )
        return length // pulse

    def _checked(self, state: State) -> State:
        def types(state: State) -> list[Any]:
            return [(x.shape, x.dtype) for x in jax.tree.leaves((state.buffers, state.derived))]

        if not isinstance(state, State) or types(state) != types(self._planned.state_types) or np.shape(state.clock):
            raise PulsifyError("this is not a state of this model. Start from model.init(), and vmap over a batch.")
        return state

    def _listed(self, results: Sequence[Any]) -> Any:
        pairs = zip(self._planned.outputs, self._planned.derivatives.guarding(results), strict=True)
        return self._planned.out_tree.unflatten([out.listing.padded(y) if out.listing else y for out, y in pairs])
