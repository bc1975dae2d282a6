"""What runs a model's live steps. Engines meet in the logical state, so a stream can move between them."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from pulsejax._lower.program import State
from pulsejax._runtime.ledger import Ledger
from pulsejax._runtime.planned import Planned
from pulsejax._version import __version__

Made = TypeVar("Made")
Results = list[Any]  # NumPy arrays that nothing else holds; in a step, None for each output with no time axis


class Solo(Protocol):
    """One stream's state, as an engine holds it."""

    def step(self, width: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        """Advance by `width` pulses: 1, or the engine's `backlog_width`. Also returns the flags."""

    def end(self, rest: int, chunks: Sequence[np.ndarray]) -> tuple[Results, int]:
        """Changes nothing."""

    def read(self) -> State: ...


class Batch(Protocol):
    """The state of a pool's slots."""

    def step(self, slots: Sequence[int], chunks: Sequence[Sequence[Any]]) -> tuple[Sequence[int], Results, Any]:
        """Give each slot one pulse. Returns each slot's place in the batched outputs and flags, and those."""

    def read(self, slot: int) -> State: ...

    def write(self, slot: int, state: State) -> None: ...

    def recover(self) -> bool:
        """After an exception. False if the state of every slot was lost."""


class Engine(abc.ABC):
    """`siblings` gives the same model's engine of a name."""

    name: str
    platform: str
    backlog_width: int
    first: State  # of a new stream
    devices: list[Any]
    state_bytes: int  # as it is held
    weight_bytes: int  # that a step reads from memory

    def __init__(self, planned: Planned, originals: Sequence[Any], siblings: Callable[[str], "Engine"]) -> None:
        self.planned, self.originals, self.siblings = planned, originals, siblings
        self.can_fail = bool(planned.plan.step(planned.plan.tick()).checks)
        self._made: dict[Hashable, Any] = {}

    @abc.abstractmethod
    def step(self, width: int) -> object:
        """Compile the step, if that is still to do."""

    @abc.abstractmethod
    def end(self) -> object:
        """Compile the end, if that is still to do."""

    @abc.abstractmethod
    def solo(self, state: State) -> Solo: ...

    @abc.abstractmethod
    def batch(self, slots: int, devices: Sequence[Any]) -> Batch: ...

    def once(self, name: Hashable, make: Callable[[], Made]) -> Made:
        """What takes long to make is made by the first thread that asks, under the model's own settings."""
        if name not in self._made:
            with self.planned.compiling, self.planned.settings.live():
                if name not in self._made:
                    self._made[name] = make()
        return self._made[name]

    def close(self, ledger: Ledger, solo: Solo) -> Any:
        """The rest of the output of a stream that may end here. It changes nothing."""
        if ledger.is_short or (ledger.ready and not ledger.stepped):  # or it resumed with its input held back
            with self.planned.settings.live(), self.planned.settings.kept():
                return ledger.emit_offline(self.originals)
        results, flags = solo.end(ledger.waiting, ledger.last_pulse())
        self.planned.raise_for(flags)
        return ledger.emit_end(results)


def chunk_examples(planned: Planned, width: int) -> list[np.ndarray]:
    return [np.zeros(port.sized(width * planned.plan.pulse), port.dtype) for port in planned.signature.ports]


def environment(platform: str) -> str:
    """What decides how results are rounded."""
    return f"pulsejax {__version__}, JAX {jax.__version__}, {platform}"
