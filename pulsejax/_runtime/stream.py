"""One live stream."""

from typing import Any

import numpy as np

from pulsejax._errors import PulsifyError
from pulsejax._runtime import archive, saved
from pulsejax._runtime.compiled import Compiled


class Stream:
    """Takes pieces of any size, and returns the frames that have become final. Use it from one thread at a time."""

    def __init__(self, compiled: Compiled, snapshot: saved.Snapshot) -> None:
        self._compiled, self._ledger = compiled, snapshot.ledger
        self._steps = {width: compiled.step(width) for width in (1, compiled.backlog_width)}
        self._end = compiled.end
        self._state: Any = compiled.place(snapshot.packed)

    def push(self, *pieces: Any) -> Any:
        """Feed frames of each streamed argument, none included. A piece that is refused changes nothing."""
        self._check_open()
        compiled, ledger = self._compiled, self._ledger
        ledger.add(*ledger.accept(pieces))
        since, steps, flags = ledger.stepped, [], None
        while ready := ledger.ready:
            width = compiled.backlog_width if ready >= compiled.backlog_width else 1
            self._state, results, flags = self._steps[width](compiled.passed, self._state, *ledger.take(width))
            steps.append(results)
        if flags is not None:
            ledger.flags = int(np.asarray(flags))
            compiled.planned.raise_for(ledger.flags)
        return ledger.emit(steps, since)

    def close(self) -> Any:
        """End the stream, and return the remaining frames and the outputs that have no time axis."""
        self._check_open()
        results = self._compiled.close(self._ledger, self._state)
        self._state = None
        return results

    def save(self, path: archive.Path) -> None:
        """Write the stream's state for `model.stream(resume=path)`. The stream goes on."""
        saved.save(path, self._compiled, self._snapshot())

    def _snapshot(self) -> saved.Snapshot:
        self._check_open()
        return saved.Snapshot(self._ledger, [np.array(x) for x in self._state])

    def _hand_over(self, compiled: Compiled) -> saved.Snapshot:
        if compiled is not self._compiled and compiled.fingerprint != self._compiled.fingerprint:
            raise PulsifyError("this stream belongs to another model.")
        snapshot, self._state = self._snapshot(), None
        return snapshot

    def _check_open(self) -> None:
        if self._state is None:
            raise PulsifyError("this stream is closed. Start another with model.stream().")
