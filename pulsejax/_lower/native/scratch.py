"""Where each temporary buffer lies in the one block of scratch. Buffers that are never alive together share it."""

import bisect
import itertools

from pulsejax._lower.native.steps import Control, Step
from pulsejax._lower.native.stock import padded
from pulsejax._lower.native.views import Buffer


def _lifetimes(steps: list[Step]) -> dict[Buffer, tuple[int, int]]:
    spans: dict[Buffer, tuple[int, int]] = {}
    controls: list[tuple[int, int, list[Buffer]]] = []
    clock = itertools.count()

    def touch(buffers: list[Buffer]) -> int:
        now = next(clock)
        spans.update({buffer: (spans.get(buffer, (now,))[0], now) for buffer in buffers})
        return now

    def visit(block: list[Step]) -> None:
        for step in block:
            if isinstance(step, Control):
                own = [view.buffer for view in (step.scalar, *step.scalar.positions())]
                start = touch(own)
                for inner in step.blocks:
                    visit(inner)
                controls.append((start, touch(own), list(step.reads | step.writes)))
            else:
                touch([part.buffer for view in step.views for part in (view, *view.positions())])

    visit(steps)
    for start, stop, buffers in controls:  # what crosses into a loop, or out of it, lives through every round
        for buffer in buffers:
            first, last = spans[buffer]
            if first < start or last > stop:
                spans[buffer] = min(first, start), max(last, stop)
    return spans


def place(steps: list[Step]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset in bytes, and the size of the block. The lowest gap that fits is taken."""
    spans = {b: span for b, span in _lifetimes(steps).items() if b.values is None and not b.is_external}
    offsets: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    for buffer in sorted(spans, key=spans.__getitem__):
        alive, offset = [other for other in alive if spans[other][1] >= spans[buffer][0]], 0
        for other in alive:
            if offset + buffer.nbytes <= offsets[other]:
                break
            offset = offsets[other] + padded(other.nbytes)
        offsets[buffer] = offset
        bisect.insort(alive, buffer, key=offsets.__getitem__)
    return offsets, max((offset + buffer.nbytes for buffer, offset in offsets.items()), default=0)
