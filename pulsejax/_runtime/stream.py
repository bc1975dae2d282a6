"""One live stream."""

import copy
from typing import Any, NoReturn

from pulsejax._errors import PulsifyError
from pulsejax._runtime import archive, saved
from pulsejax._runtime.engine import Engine, successor
from pulsejax._runtime.ledger import Piece


class Stream:
    """Takes pieces of any size, and returns the frames that have become final. Use it from one thread at a time."""

    def __init__(self, engine: Engine, snapshot: saved.Snapshot) -> None:
        self._engine, self._ledger, self._listed = engine, snapshot.ledger, engine.planned.out_tree.unflatten
        engine.prepare()
        self._solo: Any = engine.solo(snapshot.state)

    @property
    def engine(self) -> str:
        """What runs its steps: "native" or "xla"."""
        return self._engine.name

    def push(self, *pieces: Any) -> Any:
        """Feed frames of each streamed argument, none included. A piece that is refused changes nothing.

        Any other exception, such as KeyboardInterrupt, may cost frames. Every later call then says so.
        """
        ledger, piece = self._ledger, None
        if self._solo is None or not ledger.is_steady(pieces):
            self._check_open()
            piece = ledger.accept(pieces)
        try:
            if piece is not None:
                return self._advance(piece)
            ledger.stepped += ledger.pulse
            results, flags = self._solo.step(1, pieces)
            return self._fail(flags) if flags else self._listed(results)
        except BaseException:
            ledger.broken = not ledger.flags
            raise

    def _advance(self, piece: Piece) -> Any:
        ledger = self._ledger
        ledger.add(piece)
        since, steps = ledger.stepped, self._engine.advance(ledger, self._solo)
        self._engine.planned.raise_for(ledger.flags)
        return ledger.emit(steps, since)

    def _fail(self, flags: int) -> Any:
        self._ledger.fail(flags)
        self._engine.planned.raise_for(flags)

    def update(self, /, **controls: Any) -> None:
        """Change some controls from the next step on. The history stays, and a refused value changes nothing."""
        self._check_open()
        self._ledger.check_whole()
        self._engine.steer(self._ledger, self._solo, self._engine.binding.changed(self._ledger.controls, controls))

    def switch(self, model: Any) -> None:
        """Go on with the weights of another model of the same function, over the same history and controls."""
        self._check_open()
        self._ledger.check_whole()
        engine = successor(self._engine, model)
        self._ledger.broken = True  # until every part has the new weights
        self._solo.switch(engine)
        engine.steer(self._ledger, self._solo, self._ledger.controls)
        self._engine, self._ledger.broken = engine, False

    def close(self, check: bool = True) -> Any:
        """End the stream, and return the remaining frames and the outputs that have no time axis.

        With `check`, the function is traced at the stream's length, once for each length, to confirm that it is the
        one that was streamed. If it is not, this raises and the stream stays open.
        """
        self._check_open()
        length = self._ledger.final_length()
        if check:
            self._engine.planned.confirm_stream(length)
        results = self._engine.close(self._ledger, self._solo)
        self._solo = None
        return results

    def save(self, path: archive.Path) -> None:
        """Write the stream's state for `model.stream(resume=path)`. The stream goes on."""
        saved.save(path, self._engine, self._snapshot())

    def __copy__(self) -> "Stream":
        """A stream with the same past, which goes on by itself."""
        return Stream(self._engine, self._snapshot())

    def __deepcopy__(self, memo: object) -> "Stream":
        return copy.copy(self)

    def __reduce__(self) -> NoReturn:
        raise PulsifyError("a stream cannot be pickled. Use stream.save(path) and model.stream(resume=path).")

    def _snapshot(self) -> saved.Snapshot:
        self._check_open()
        self._ledger.check_whole()
        return saved.Snapshot(copy.copy(self._ledger), self._solo.read())

    def _check_open(self) -> None:
        if self._solo is None:
            raise PulsifyError("this stream is closed. Start another with model.stream().")
