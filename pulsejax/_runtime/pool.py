"""Many live streams, stepped in batches."""

import copy
import heapq
import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax

from pulsejax._errors import PulsifyError
from pulsejax._runtime import archive, limits, saved
from pulsejax._runtime.engine import Engine, successor
from pulsejax._runtime.ledger import Ledger, Piece
from pulsejax._runtime.stream import Stream

_LONG_BACKLOG = 32  # pulses that are worth taking a stream out of the batch for


class Tenant(NamedTuple):
    slot: int
    ledger: Ledger


class Pool:
    """Streams that open, pause and close at their own times. Each gives the result of its solo run.

    Every method may be called from any thread; calls take turns. One that is refused has changed nothing. Any other
    exception, such as KeyboardInterrupt, can break only the streams that the call was given, and they then say so.
    """

    def __init__(self, engine: Engine, size: int, mesh: jax.sharding.Mesh | None) -> None:
        devices = engine.devices if mesh is None else list(mesh.local_devices)
        if mesh is not None:  # each process serves the slots of its own devices
            owners = itertools.islice(itertools.cycle(mesh.devices.flat), size)
            size = sum(device in devices for device in owners)
            if not size:
                raise PulsifyError("no slot of this pool lies on this process's devices. Make the pool larger.")
        rows = size if devices[0].platform == "cpu" else -(-size // len(devices))  # CPU devices share one memory
        state = rows * engine.state_bytes
        limits.check_room(f"the state of {rows} streams", state, devices[0], "Make the pool smaller.")
        self.size, self._settings = size, engine.planned.settings
        with engine.planned.compiling, self._settings.live():
            self._batched = engine.batch(size, devices)
        engine.prepare()
        engine.end()  # a close holds up the other streams
        self._open: dict[int, Tenant] = {}
        self._free: list[int] = []
        self._keys = itertools.count()
        self._lock = threading.RLock()

    @property
    def _engine(self) -> Engine:
        return self._batched.engine

    @property
    def engine(self) -> str:
        """What runs its steps: "native" or "xla"."""
        return self._engine.name

    def __len__(self) -> int:
        return len(self._open)

    def __reduce__(self) -> NoReturn:
        raise PulsifyError("a pool cannot be copied or pickled. Use pool.save(key, path) and pool.open(resume=path).")

    def open(self, resume: archive.Path | Stream | None = None, controls: Mapping[str, Any] | None = None) -> int:
        """Start a stream and return its key, which is never used again.

        `resume` continues a saved stream, or takes over a live `Stream` of this model, which is then closed.
        """
        engine = self._engine
        if isinstance(resume, Stream):
            live, state = resume, resume._solo
            snapshot = saved.moved(resume._snapshot(), resume._engine, engine)
        else:
            live, state, snapshot = None, None, saved.start(engine, resume)
        snapshot = saved.steered(engine, snapshot, controls)
        key = -1
        try:
            with self._lock, self._settings.live():
                key, slot = next(self._keys), self._take_slot()
                held = self._batched.held(slot)
                held.write(snapshot.state)
                if engine is not self._engine:  # another thread has switched meanwhile
                    self._engine.steer(snapshot.ledger, held, snapshot.ledger.controls)
                self._open[key] = Tenant(slot, snapshot.ledger)
                if live is not None:
                    live._solo = None
                return key
        except BaseException:  # the caller gets no key, so it keeps its stream
            if live is not None:
                live._solo = state
            with self._lock:
                self._open.pop(key, None)
            self._recover(())
            raise

    def push(self, pieces: Mapping[int, Any]) -> dict[int, Any]:
        """Feed some of the streams: `{key: piece}`, or `{key: (piece, ...)}` for several streamed arguments.

        A stream whose data sets a flag returns no frames from then on, and its next `push` or `close` raises.
        """
        if not isinstance(pieces, Mapping):
            raise PulsifyError(f"a pool takes a mapping from keys to pieces, not {type(pieces).__name__}.")
        touched: Iterable[Ledger] = ()
        try:
            with self._lock, self._settings.for_a_step():
                ledgers = {key: self._find(key).ledger for key in pieces}
                uneven = [key for key, ledger in ledgers.items() if not ledger.is_steady((pieces[key],))]
                accepted = {key: self._accept(key, pieces[key]) for key in uneven}
                touched = ledgers.values()
                for ledger in touched:  # no other thread may see them half advanced
                    ledger.broken = True
                results = self._push(ledgers, pieces, accepted)
                for ledger in touched:
                    ledger.broken = False
                return results
        except BaseException:
            self._recover(touched)
            raise

    def _push(
        self, ledgers: dict[int, Ledger], pieces: Mapping[int, Any], accepted: dict[int, Piece]
    ) -> dict[int, Any]:
        """The pieces that were not `accepted` one by one are steady pulses."""
        steady = {key: (x,) for key, x in pieces.items() if key not in accepted}
        for key in steady:
            ledgers[key].stepped += ledgers[key].pulse
        for key, piece in accepted.items():
            ledgers[key].add(piece)
        since = {key: ledgers[key].stepped for key in accepted}
        steps: dict[int, list[Any]] = {key: [] for key in accepted}
        first: dict[int, list[Any]] = {}
        chunks, waiting = steady, {key: ledgers[key] for key in accepted}
        while (waiting := self._after_backlogs(waiting, steps)) or chunks:
            stepped = self._step(chunks | {key: ledger.take(1) for key, ledger in waiting.items()})
            for key in waiting.keys() & stepped.keys():
                steps[key].append(stepped[key])
            first, chunks = stepped if chunks else first, {}
        listed = self._engine.planned.out_tree.unflatten
        return {
            key: listed(first[key]) if key in steady and key in first else s.emit(steps.get(key, []), since.get(key, 0))
            for key, s in ledgers.items()
        }

    def _after_backlogs(self, ledgers: dict[int, Ledger], steps: dict[int, list[Any]]) -> dict[int, Ledger]:
        """Work off long backlogs as a solo stream would, and return the streams that still have a pulse ready."""
        widest = self._engine.backlog_width
        for key, ledger in ledgers.items():
            leave = 0 if len(ledgers) == 1 else widest - 1 if widest > 1 else ledger.ready
            if ledger.ready >= _LONG_BACKLOG and ledger.ready > leave:
                with self._batched.alone(self._open[key].slot) as solo:
                    steps[key] += self._engine.advance(ledger, solo, leave)
        return {key: ledger for key, ledger in ledgers.items() if ledger.ready}

    def _step(self, chunks: Mapping[int, Sequence[Any]]) -> dict[int, list[Any]]:
        """One pulse for each of these streams, and the outputs of those that set no flag."""
        places, results, flags = self._batched.step([self._open[key].slot for key in chunks], list(chunks.values()))
        outputs = {}
        for key, place in zip(chunks, places, strict=True):
            if flags is not None and flags[place]:
                self._open[key].ledger.fail(int(flags[place]))
            else:
                outputs[key] = [y if y is None else y[place] for y in results]
        return outputs

    def _recover(self, touched: Iterable[Ledger]) -> None:
        """After an exception. The caller never got the frames of the streams that were `touched`."""
        for ledger in touched:
            ledger.broken = True
        with self._lock, self._settings.live():
            if not self._batched.recover():
                for tenant in self._open.values():
                    tenant.ledger.broken = True

    def update(self, key: int, /, **controls: Any) -> None:
        """As `Stream.update`, for one stream."""
        try:
            with self._lock, self._settings.for_a_step():
                slot, ledger = self._find(key)
                ledger.check_whole()
                self._engine.steer(
                    ledger, self._batched.held(slot), self._engine.binding.changed(ledger.controls, controls)
                )
        except BaseException:
            self._recover(())
            raise

    def switch(self, model: Any) -> None:
        """As `Stream.switch`, for all streams at once, and for those that open later."""
        engine = successor(self._engine, model)
        try:
            with self._lock, self._settings.live():
                whole = [tenant for tenant in self._open.values() if not tenant.ledger.broken]
                steered = whole if engine.planned.plan.controls.derived or engine.planned.plan.lead_in else []
                for _, ledger in steered:  # until it has the new weights in what is derived from them
                    ledger.broken = True
                self._batched.switch(engine)
                for slot, ledger in steered:
                    engine.steer(ledger, self._batched.held(slot), ledger.controls)
                    ledger.broken = False
        except BaseException:
            self._recover(())
            raise

    def close(self, key: int, check: bool = True) -> Any:
        """End a stream and free its slot. If it cannot end at this length it stays open; `detach` always frees it.

        `check` is as in `Stream.close`. The other streams go on while the function is traced.
        """
        confirmed = None
        while True:  # another thread may push while a length is confirmed
            with self._lock:
                length = self._find(key).ledger.final_length()
                if length == confirmed or not check:
                    ledger, state = self._snapshot(key)
                    results = self._engine.close(ledger, self._engine.solo(state))
                    self._release(key)
                    return results
            self._engine.planned.confirm_stream(length)
            confirmed = length

    def detach(self, key: int) -> Stream:
        """Move a stream out of the pool, to go on alone."""
        with self._lock:
            stream = Stream(self._engine, self._snapshot(key))
            self._release(key)
            return stream

    def save(self, key: int, path: archive.Path) -> None:
        """As `Stream.save`. The stream stays in the pool."""
        with self._lock:
            self._find(key).ledger.check_whole()
            engine, snapshot = self._engine, self._snapshot(key)
        saved.save(path, engine, snapshot)

    def _accept(self, key: int, piece: Any) -> Piece:
        several, ledger = self._engine.planned.signature.arguments_streamed > 1, self._open[key].ledger
        try:
            return ledger.accept(tuple(piece) if several and isinstance(piece, (tuple, list)) else (piece,))
        except PulsifyError as error:
            raise PulsifyError(f"stream {key}: {error.problem}", error.reason, error.lines, error.advice) from None

    def _find(self, key: Any) -> Tenant:
        try:
            return self._open[key]
        except (KeyError, TypeError):
            raise PulsifyError(f"no open stream has the key {limits.brief(key)}.") from None

    def _snapshot(self, key: int) -> saved.Snapshot:
        slot, ledger = self._find(key)
        with self._settings.live():
            return saved.Snapshot(copy.copy(ledger), self._batched.held(slot).read())

    def _take_slot(self) -> int:
        if len(self._free) + len(self._open) != self.size:  # at first, and after an interrupted call
            self._free = sorted(set(range(self.size)) - {tenant.slot for tenant in self._open.values()})
        if not self._free:
            raise PulsifyError(f"the pool is full: all {self.size} slots are open. Close a stream first.")
        return heapq.heappop(self._free)

    def _release(self, key: int) -> None:
        heapq.heappush(self._free, self._open.pop(key).slot)
