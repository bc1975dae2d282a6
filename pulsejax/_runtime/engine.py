"""What runs a model's live steps. Engines meet in the logical state, so a stream can move between them."""

import abc
import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from pulsejax._errors import PulsifyError
from pulsejax._lower.program import State
from pulsejax._runtime.binding import Arrays, Binding
from pulsejax._runtime.ledger import Ledger
from pulsejax._runtime.once import Once
from pulsejax._runtime.planned import Planned
from pulsejax._version import __version__

Results = list[Any]  # NumPy arrays that nothing else holds; in a step, None for each output with no time axis


class Held(Protocol):
    """One stream's state, as an engine holds it. It has what is derived from the controls; the ledger has those."""

    def read(self) -> State: ...

    def write(self, state: State) -> None: ...

    def steer(self, derived: Arrays) -> None:
        """Write only that part of the state."""


class Solo(Held, Protocol):
    def step(self, width: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        """Advance by `width` pulses: 1, or the engine's `backlog_width`. Also returns the flags."""

    def end(self, rest: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        """Changes nothing."""

    def switch(self, engine: "Engine") -> None:
        """To an engine of the same name and plan."""


class Batch(Protocol):
    """The state of a pool's slots."""

    engine: Any

    def step(self, slots: Sequence[int], chunks: Sequence[Sequence[Any]]) -> tuple[Sequence[int], Results, Any]:
        """Give each slot one pulse. Returns each slot's place in the batched outputs and flags, and those."""

    def held(self, slot: int) -> Held: ...

    def alone(self, slot: int) -> contextlib.AbstractContextManager[Solo]:
        """The slot as a stream of its own, for a while."""

    def switch(self, engine: "Engine") -> None: ...

    def recover(self) -> bool:
        """After an exception. False if the state of every slot was lost."""


class Engine(abc.ABC):
    """Its code belongs to the plan, and its weights to the model. `siblings` gives the model's engine of a name."""

    name: str
    platform: str
    backlog_width: int
    first: State  # of a new stream with the default controls
    devices: list[Any]
    state_bytes: int  # as it is held
    weight_bytes: int  # that a step reads from memory

    def __init__(self, binding: Binding, siblings: Callable[[str], "Engine"]) -> None:
        planned = binding.planned
        self.binding, self.planned, self.originals, self.siblings = binding, planned, binding.originals, siblings
        self.can_fail = bool(planned.plan.step(planned.plan.tick()).checks)
        self._own = Once(planned.compiling, planned.settings, "preparing the weights")
        self.once = self._own.once

    @abc.abstractmethod
    def step(self, width: int) -> object:
        """Compile the step, if that is still to do."""

    @abc.abstractmethod
    def end(self) -> object:
        """Compile the end, if that is still to do."""

    @abc.abstractmethod
    def lead_in(self, derived: Arrays) -> State:
        """The first state of a plan that has frames before its input."""

    @abc.abstractmethod
    def follow(self, other: "Engine") -> None:
        """Lay the weights out for every program that another model's engine uses, so that a switch need not."""

    @abc.abstractmethod
    def solo(self, state: State) -> Solo: ...

    @abc.abstractmethod
    def batch(self, slots: int, devices: Sequence[Any]) -> Batch: ...

    def made(self) -> list[Hashable]:
        return list(self._own.made)

    def prepare(self) -> None:
        """Compile now, so that no push waits."""
        self.step(1), self.step(self.backlog_width)

    def derive(self, controls: Arrays) -> Arrays:
        """Do the work that depends on controls and weights alone."""
        planned, shared = self.planned, self.binding.shared
        if not planned.plan.controls.derived:
            return ()
        compiled = planned.shared.once("derive", lambda: planned.derive.lower(shared, controls).compile())
        with planned.settings.for_a_step():
            return tuple(map(np.asarray, compiled(shared, controls)))

    def start(self, derived: Arrays) -> State:
        if self.planned.plan.lead_in:
            return self.lead_in(derived)
        return self.planned.zero_state(derived)

    def steer(self, ledger: Ledger, held: Held, controls: Arrays) -> None:
        """Give a stream these controls, and this engine's weights in all that is derived from them."""
        derived, was_broken = self.derive(controls), ledger.broken
        ledger.broken = True  # until the two agree again
        if self.planned.plan.lead_in and not ledger.stepped:
            held.write(self.start(derived))
        elif derived:
            held.steer(derived)
        ledger.controls, ledger.broken = controls, was_broken

    def advance(self, ledger: Ledger, solo: Solo, leave: int = 0) -> list[Results]:
        """Step until no more than `leave` pulses are ready, or the data sets a flag."""
        steps = []
        while (ready := ledger.ready) > leave:
            width = self.backlog_width if ready >= self.backlog_width else 1
            results, flags = solo.step(width, ledger.take(width))
            if flags:
                ledger.fail(flags)
            else:
                steps.append(results)
        return steps

    def close(self, ledger: Ledger, solo: Solo) -> Any:
        """The rest of the output of a stream that may end here. It changes nothing."""
        if ledger.is_short or (ledger.ready and not ledger.stepped):  # or it resumed with its input held back
            with self.planned.settings.live(), self.planned.settings.kept():
                return ledger.emit_offline(self.binding.arguments(ledger.controls))
        results, flags = solo.end(ledger.waiting, ledger.last_pulse())
        self.planned.raise_for(flags)
        return ledger.emit_end(results)


def successor(engine: Engine, model: Any) -> Engine:
    """The engine that takes over when a stream switches to `model`."""
    if not hasattr(model, "_engine_after"):
        raise PulsifyError(f"switch takes a model that bind made, not {type(model).__name__}.")
    return model._engine_after(engine)


def chunk_examples(planned: Planned, width: int) -> list[np.ndarray]:
    return [np.zeros(port.sized(width * planned.plan.pulse), port.dtype) for port in planned.signature.ports]


def environment(platform: str) -> str:
    """What decides how results are rounded."""
    return f"pulsejax {__version__}, JAX {jax.__version__}, {platform}"
