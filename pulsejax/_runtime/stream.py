"""One live stream."""

import os
from typing import Any

import numpy as np

from pulsejax._errors import PulsifyError
from pulsejax._runtime.compiled import Compiled
from pulsejax._runtime.ledger import Ledger


class Stream:
    """Takes pieces of any size, and returns the output frames that have become final. Use it from one thread at a time."""

    def __init__(self, compiled: Compiled, resume: str | os.PathLike[str] | None = None) -> None:
        self._compiled, self._ledger = compiled, Ledger(compiled.planned)
        self._state: Any = compiled.place(compiled.initial)
        self._flags = 0
        compiled.step(1), compiled.step(compiled.backlog_width), compiled.end

    def push(self, *pieces: Any) -> Any:
        """Feed frames of each streamed argument, none included. A piece that is refused changes nothing."""
        self._check_open()
        compiled, ledger = self._compiled, self._ledger
        ledger.add(*ledger.accept(pieces))
        since, steps, flags = ledger.stepped, [], None
        while ready := ledger.ready:
            width = compiled.backlog_width if ready >= compiled.backlog_width else 1
            self._state, results, flags = compiled.step(width)(compiled.passed, self._state, *ledger.take(width))
            steps.append(results)
        if flags is not None:
            self._flags = int(np.asarray(flags))
            self._check_open()
        return ledger.emit(steps, since)

    def close(self) -> Any:
        """End the stream, and return the remaining frames and the outputs that have no time axis."""
        self._check_open()
        results = self._compiled.close(self._ledger, self._state)
        self._state = None
        return results

    def _check_open(self) -> None:
        if self._state is None:
            raise PulsifyError("this stream is closed. Start another with model.stream().")
        self._compiled.planned.raise_for(self._flags)
