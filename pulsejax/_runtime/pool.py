"""Many live streams, stepped in batches."""

import heapq
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from pulsejax._errors import PulsifyError
from pulsejax._runtime import archive, saved
from pulsejax._runtime.batched import Batched
from pulsejax._runtime.compiled import Compiled
from pulsejax._runtime.ledger import Ledger
from pulsejax._runtime.signature import positive
from pulsejax._runtime.stream import Stream


class Pool:
    """Streams that open, pause and close at their own times. Each gives the result of its solo run.

    Every method may be called from any thread; calls take turns. One that raises has changed nothing.
    """

    def __init__(self, compiled: Compiled, size: int, mesh: jax.sharding.Mesh | None) -> None:
        size = positive("size", size)
        devices = compiled.devices if mesh is None else list(mesh.local_devices)
        if mesh is not None:  # each process serves the slots of its own devices
            owners = itertools.islice(itertools.cycle(mesh.devices.flat), size)
            size = sum(device in devices for device in owners)
            if not size:
                raise PulsifyError("no slot of this pool lies on this process's devices. Make the pool larger.")
        self.size = size
        self._compiled, self._batched = compiled, Batched(compiled, size, devices)
        _ = compiled.end  # compiled now, so that no close waits for it
        self._free = list(range(size))
        self._open: dict[int, tuple[int, Ledger]] = {}
        self._keys = itertools.count()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._open)

    def open(self, resume: archive.Path | Stream | None = None) -> int:
        """Start a stream and return its key, which is never used again.

        `resume` continues a saved stream, or takes over a live `Stream` of this model, which is then closed.
        """
        with self._lock:
            if not self._free:
                raise PulsifyError(f"the pool is full: all {self.size} slots are open. Close a stream first.")
            if isinstance(resume, Stream):
                snapshot = resume._hand_over(self._compiled)
            else:
                snapshot = saved.start(self._compiled, resume)
            key, slot = next(self._keys), heapq.heappop(self._free)
            self._batched.write(slot, snapshot.packed)
            self._open[key] = slot, snapshot.ledger
            return key

    def push(self, pieces: Mapping[int, Any]) -> dict[int, Any]:
        """Feed some of the streams: `{key: piece}`, or `{key: (piece, ...)}` for several streamed arguments.

        A stream whose data sets a flag returns no frames from then on, and its next `push` or `close` raises.
        """
        if not isinstance(pieces, Mapping):
            raise PulsifyError(f"a pool takes a mapping from keys to pieces, not {type(pieces).__name__}.")
        with self._lock:
            streams = {key: self._find(key) for key in pieces}
            if all(ledger.is_steady((pieces[key],)) for key, (_, ledger) in streams.items()) and streams:
                return self._push_steady(streams, pieces)
            accepted = [self._accept(key, ledger, pieces[key]) for key, (_, ledger) in streams.items()]
            for (_, ledger), piece in zip(streams.values(), accepted, strict=True):
                ledger.add(*piece)
            since = {key: ledger.stepped for key, (_, ledger) in streams.items()}
            steps: dict[int, list[Any]] = {key: [] for key in streams}
            while chunks := {key: ledger.take(1) for key, (_, ledger) in streams.items() if ledger.ready}:
                for key, results in self._step(chunks).items():
                    steps[key].append(results)
            return {key: ledger.emit(steps[key], since[key]) for key, (_, ledger) in streams.items()}

    def _push_steady(self, streams: dict[int, tuple[int, Ledger]], pieces: Mapping[int, Any]) -> dict[int, Any]:
        for _, ledger in streams.values():
            ledger.stepped += ledger.pulse
        results, tree = self._step({key: (x,) for key, x in pieces.items()}), self._compiled.planned.out_tree
        return {
            key: tree.unflatten(results[key]) if key in results else s.emit([], 0) for key, (_, s) in streams.items()
        }

    def _step(self, chunks: Mapping[int, Sequence[Any]]) -> dict[int, list[Any]]:
        """One pulse for each of these streams, and the outputs of those that set no flag."""
        places, results, flags = self._batched.step([self._open[key][0] for key in chunks], list(chunks.values()))
        outputs = {}
        for key, place in zip(chunks, places, strict=True):
            if flags is not None and flags[place]:
                self._open[key][1].fail(int(flags[place]))
            else:
                outputs[key] = [y if y is None else y[place] for y in results]
        return outputs

    def close(self, key: int) -> Any:
        """End a stream and free its slot. If it cannot end at this length it stays open; `detach` always frees it."""
        with self._lock:
            ledger, packed = self._snapshot(key)
            results = self._compiled.close(ledger, self._compiled.place(packed))
            self._release(key)
            return results

    def detach(self, key: int) -> Stream:
        """Move a stream out of the pool, to go on alone."""
        with self._lock:
            stream = Stream(self._compiled, self._snapshot(key))
            self._release(key)
            return stream

    def save(self, key: int, path: archive.Path) -> None:
        """As `Stream.save`. The stream stays in the pool."""
        with self._lock:
            saved.save(path, self._compiled, self._snapshot(key))

    def _accept(self, key: int, ledger: Ledger, piece: Any) -> tuple[list[Any], int]:
        several = self._compiled.planned.signature.arguments_streamed > 1
        try:
            return ledger.accept(tuple(piece) if several and isinstance(piece, (tuple, list)) else (piece,))
        except PulsifyError as error:
            raise PulsifyError(f"stream {key}: {error.problem}", error.reason, error.lines, error.advice) from None

    def _find(self, key: Any) -> tuple[int, Ledger]:
        if key not in self._open:
            raise PulsifyError(f"no open stream has the key {key!r}.")
        return self._open[key]

    def _snapshot(self, key: int) -> saved.Snapshot:
        slot, ledger = self._find(key)
        return saved.Snapshot(ledger, self._batched.read(slot))

    def _release(self, key: int) -> None:
        heapq.heappush(self._free, self._open.pop(key)[0])
