"""The host's side of one live stream: input that is waiting, and which output frames are real."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pulsejax._define.arrays import Array
from pulsejax._errors import PulsifyError
from pulsejax._ir.steps import Flag
from pulsejax._runtime.planned import Output, Planned


class Piece(NamedTuple):
    """A push that has been checked."""

    arrays: list[np.ndarray]
    length: int


class Ledger:
    """Lengths are in the plan's units. No attribute is changed in place, so a shallow copy is a snapshot."""

    def __init__(self, planned: Planned) -> None:
        self.planned, self.ports, self.pulse = planned, planned.signature.ports, planned.plan.pulse
        self.stepped = 0
        self.waiting = 0
        self.flags = 0
        self.controls: tuple[np.ndarray, ...] = ()
        self.broken = False  # a push was cut short, so frames may be missing
        self.pending = [np.zeros(port.shape, port.dtype) for port in self.ports]
        flat = planned.signature.chunk_tree == jax.tree.structure((0,) * len(self.ports))
        self._pulse_types = [(port.sized(self.pulse), port.dtype) for port in self.ports] if flat else None
        warm_up = [-(-out.delay // out.rate) * self.pulse for out in planned.outputs if out.axis is not None]
        self._settled = max([planned.plan.domain.shortest, *warm_up])
        self._latest = -1 if any(out.listing for out in planned.outputs) else planned.plan.longest - self.pulse

    @classmethod
    def of_new_stream(cls, planned: Planned) -> "Ledger":
        ledger, blank = cls(planned), planned.signature.blank
        ledger.add(Piece([np.zeros(port.sized(blank), port.dtype) for port in ledger.ports], blank))
        return ledger

    def check_whole(self) -> None:
        if self.broken:
            raise PulsifyError(
                "this stream is broken: an exception cut an earlier push short, so frames may be missing.",
                advice="Start another stream, or resume one that was saved. In a pool, detach frees its slot.",
            )

    def accept(self, pieces: tuple[Any, ...]) -> Piece:
        """Check a push. Nothing has changed if this raises."""
        self.check_whole()
        self.planned.raise_for(self.flags)
        arrays, length = self.planned.signature.accept(pieces, on_host=True)
        self.planned.check_length(self.stepped + self.waiting + length, ended=False)
        return Piece(arrays, length)

    def final_length(self) -> int:
        """The stream's length, if it may end here."""
        self.check_whole()
        self.planned.raise_for(self.flags)
        self.planned.check_length(self.stepped + self.waiting, ended=True)
        if self.is_short and self.stepped:  # saved by a release that found a lower min_length
            self.planned.raise_for(Flag.TOO_SHORT)
        return self.stepped + self.waiting

    def is_steady(self, pieces: tuple[Any, ...]) -> bool:
        """Whether this push is exactly one pulse that needs no cast, of which every output frame is real."""
        if self.waiting or self.flags or self.broken or not self._settled <= self.stepped <= self._latest:
            return False
        return [(x.shape, x.dtype) if type(x) is np.ndarray else None for x in pieces] == self._pulse_types

    def add(self, piece: Piece) -> None:
        # Always a copy: callers such as audio callbacks reuse their buffers.
        pairs = zip(self.ports, self.pending, piece.arrays, strict=True)
        self.pending = [np.concatenate([old, new], port.axis) for port, old, new in pairs]
        self.waiting += piece.length

    @property
    def is_short(self) -> bool:
        return self.stepped + self.waiting < self.planned.plan.domain.shortest

    @property
    def ready(self) -> int:
        """The whole pulses that can be stepped."""
        return 0 if self.is_short else self.waiting // self.pulse

    def take(self, pulses: int) -> list[Any]:
        length = pulses * self.pulse
        chunks = [port.frames(x, 0, length) for port, x in zip(self.ports, self.pending, strict=True)]
        self.pending = [port.frames(x, length, None) for port, x in zip(self.ports, self.pending, strict=True)]
        self.stepped, self.waiting = self.stepped + length, self.waiting - length
        if self.waiting < self.pulse:  # a view would keep the whole push alive
            chunks, self.pending = ([x.copy() for x in arrays] for arrays in (chunks, self.pending))
        return chunks

    def fail(self, flags: int) -> None:
        """The stream can give no more exact frames, so what was waiting is dropped."""
        self.flags, self.waiting = flags, 0
        self.pending = [np.zeros(port.shape, port.dtype) for port in self.ports]

    def last_pulse(self) -> list[Any]:
        chunks = [np.zeros(port.sized(self.pulse), port.dtype) for port in self.ports]
        for port, chunk, x in zip(self.ports, chunks, self.pending, strict=True):
            port.frames(chunk, 0, self.waiting)[...] = x
        return chunks

    def emit(self, steps: Sequence[Sequence[Any]], since: int) -> Any:
        """The real frames in the outputs of `steps`, which began when `since` had been stepped."""
        results: list[Any] = []
        for k, (out, x) in enumerate(zip(self.planned.outputs, self.planned.plan.outputs, strict=True)):
            if out.axis is None:
                results.append(None)
                continue
            parts = [step[k] for step in steps] or [np.zeros(x.sized(0), x.dtype)]
            results.append(self._real(out, np.concatenate(parts, out.axis), since, None))
        return self.planned.out_tree.unflatten(results)

    def emit_end(self, results: Sequence[Array]) -> Any:
        pairs = zip(self.planned.outputs, map(np.array, results), strict=True)
        length = self.stepped + self.waiting
        real = [y if out.axis is None else self._real(out, y, self.stepped, out.length(length)) for out, y in pairs]
        return self.planned.out_tree.unflatten(real)

    def emit_offline(self, weights: Sequence[Array]) -> Any:
        pairs = zip(self.planned.outputs, map(np.array, self.planned.offline(weights, self.pending)), strict=True)
        return self.planned.out_tree.unflatten([out.listing.piece(y, 0, 0) if out.listing else y for out, y in pairs])

    def _real(self, out: Output, y: np.ndarray, since: int, total: int | None) -> np.ndarray:
        assert out.axis is not None
        first = since // self.pulse * out.rate - out.delay
        y = y[(slice(None),) * out.axis + (slice(max(-first, 0), None if total is None else total - first),)]
        return out.listing.piece(y, out.axis, max(first, 0)) if out.listing else y
