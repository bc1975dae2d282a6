"""One live stream."""

from collections.abc import Sequence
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
        _ = compiled.end  # compiled now, so that close does not wait for it
        self._only_summaries = all(out.axis is None for out in compiled.planned.outputs)
        self._state: Any = compiled.place(snapshot.packed)

    def push(self, *pieces: Any) -> Any:
        """Feed frames of each streamed argument, none included. A piece that is refused changes nothing."""
        compiled, ledger = self._compiled, self._ledger
        if self._state is not None and ledger.is_steady(pieces):
            ledger.stepped += ledger.pulse
            return compiled.planned.out_tree.unflatten(self._step(1, pieces))
        self._check_open()
        ledger.add(*ledger.accept(pieces))
        since, steps = ledger.stepped, []
        while ready := ledger.ready:
            width = compiled.backlog_width if ready >= compiled.backlog_width else 1
            steps.append(self._step(width, ledger.take(width)))
        return ledger.emit(steps, since)

    def _step(self, width: int, chunks: Sequence[Any]) -> list[Any]:
        self._state, results, flags = self._steps[width](self._compiled.passed, self._state, *chunks)
        if self._only_summaries:  # no output to wait for, and the caller may reuse its buffer
            self._state[0].block_until_ready()
        if flags is not None and (raised := int(np.asarray(flags))):
            self._ledger.fail(raised)
            self._compiled.planned.raise_for(raised)
        return [y if y is None else np.array(y) for y in results]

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
