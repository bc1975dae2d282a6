"""One live stream."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from pulsejax._errors import PulsifyError
from pulsejax._runtime import archive, saved
from pulsejax._runtime.compiled import Compiled
from pulsejax._runtime.ledger import Piece


class Stream:
    """Takes pieces of any size, and returns the frames that have become final. Use it from one thread at a time."""

    def __init__(self, compiled: Compiled, snapshot: saved.Snapshot) -> None:
        self._compiled, self._ledger, self._settings = compiled, snapshot.ledger, compiled.planned.settings
        self._steps = {width: compiled.step(width) for width in (1, compiled.backlog_width)}
        compiled.end()  # compiled now, so that close does not wait for it
        self._only_summaries = all(out.axis is None for out in compiled.planned.outputs)
        self._state: Any = compiled.place(snapshot.packed)

    def push(self, *pieces: Any) -> Any:
        """Feed frames of each streamed argument, none included. A piece that is refused changes nothing.

        Any other exception, such as KeyboardInterrupt, may cost frames. Every later call then says so.
        """
        ledger, piece = self._ledger, None
        if self._state is None or not ledger.is_steady(pieces):
            self._check_open()
            piece = ledger.accept(pieces)
        try:
            if self._settings.suit_a_step():
                return self._advance(pieces, piece)
            with self._settings.live():
                return self._advance(pieces, piece)
        except BaseException:
            ledger.broken = not ledger.flags
            raise

    def _advance(self, pieces: Sequence[Any], piece: Piece | None) -> Any:
        compiled, ledger = self._compiled, self._ledger
        if piece is None:
            ledger.stepped += ledger.pulse
            return compiled.planned.out_tree.unflatten(self._step(1, pieces))
        ledger.add(piece)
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

    def close(self, check: bool = True) -> Any:
        """End the stream, and return the remaining frames and the outputs that have no time axis.

        With `check`, the function is traced at the stream's length, once for each length, to confirm that it is the
        one that was streamed. If it is not, this raises and the stream stays open.
        """
        self._check_open()
        length = self._ledger.final_length()
        if check:
            self._compiled.planned.confirm_stream(length)
        results = self._compiled.close(self._ledger, self._state)
        self._state = None
        return results

    def save(self, path: archive.Path) -> None:
        """Write the stream's state for `model.stream(resume=path)`. The stream goes on."""
        saved.save(path, self._compiled, self._snapshot())

    def __copy__(self) -> "Stream":
        """A stream with the same past, which goes on by itself."""
        return Stream(self._compiled, self._snapshot())

    def __deepcopy__(self, memo: object) -> "Stream":
        return copy.copy(self)

    def __reduce__(self) -> NoReturn:
        raise PulsifyError("a stream cannot be pickled. Use stream.save(path) and model.stream(resume=path).")

    def _snapshot(self) -> saved.Snapshot:
        self._check_open()
        self._ledger.check_whole()
        with self._settings.live():
            return saved.Snapshot(copy.copy(self._ledger), [np.array(x) for x in self._state])

    def _check_open(self) -> None:
        if self._state is None:
            raise PulsifyError("this stream is closed. Start another with model.stream().")
