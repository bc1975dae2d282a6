"""Rewrites of the program that save memory traffic: updates in place, and fused nests."""

import functools
from collections import Counter
from collections.abc import Iterable

from pulsejax._lower.native.loads import Load, rewriter
from pulsejax._lower.native.schedule import is_long_chain, schedule
from pulsejax._lower.native.steps import Control, Nest, Repeat, Step, Store, conflict, walk
from pulsejax._lower.native.target import Target
from pulsejax._lower.native.views import Buffer, View, inverse

_MOST_NODES, _MOST_STORES, _MOST_REDUCTIONS = 200, 6, 2


def in_place(steps: list[Step], owned: Iterable[Buffer], clones: set[Buffer]) -> list[Step]:
    """Where an update starts by cloning a buffer that nothing reads again, update the buffer itself.

    A block may overwrite the scratch that it fills, and the `owned` state or carry that it assigns at its end.
    Its results are copied out by steps of its own, so every use is in sight.
    """
    steps, mine, k = list(steps), set(owned), 0
    while k < len(steps):
        step = steps[k]
        if isinstance(step, Nest) and step.writes <= clones and (source := _whole_copy(step)) in mine:
            (clone,) = step.writes
            if source is not None and _is_free(source, clone, steps[k + 1 :]):
                source.is_assembled = False
                rename = functools.partial(_renamed, clone, source)
                steps[k:] = [s.with_views(rename) if clone in s.reads | s.writes else s for s in steps[k + 1 :]]
                continue
        mine.update(buffer for buffer in step.writes if not buffer.is_external)
        k += 1
    return [step for step in steps if not (isinstance(step, Nest) and step.copied == step.stores[0].view)]


def _whole_copy(step: Step) -> Buffer | None:
    """The buffer that `step` copies, if it copies every element to the same place in another."""
    if not isinstance(step, Nest) or (source := step.copied) is None:
        return None
    target = step.stores[0].view
    is_whole = source.buffer.size == target.buffer.size == target.size and not target.lookups
    return source.buffer if is_whole and source._replace(buffer=target.buffer) == target else None


def _is_free(source: Buffer, clone: Buffer, later: list[Step]) -> bool:
    for k, step in enumerate(later):
        if source in step.reads:
            return False
        if source in step.writes:
            rest = later[k + 1 :] if _whole_copy(step) is clone else later[k:]
            return not any(clone in s.reads or clone in s.writes for s in rest)
    return True


def _renamed(old: Buffer, new: Buffer, view: View) -> View:
    lookups = tuple(lookup._replace(position=_renamed(old, new, lookup.position)) for lookup in view.lookups)
    return view._replace(buffer=new if view.buffer is old else view.buffer, lookups=lookups)


def without_dead(steps: list[Step]) -> list[Step]:
    needed: set[Buffer] = set()
    kept: list[Step] = []
    for step in reversed(steps):
        if any(buffer.is_external or buffer in needed for buffer in step.writes):
            needed |= step.reads
            kept.append(step)
    return kept[::-1]


def fused(steps: list[Step], target: Target) -> list[Step]:
    return _Fuser(steps, target).block(steps)


class _Fuser:
    """Joins each nest to those whose stores it loads point for point, and drops the stores that leaves unread."""

    def __init__(self, steps: list[Step], target: Target) -> None:
        self._target = target
        self._readers = Counter(buffer for step in walk(steps) if isinstance(step, Nest) for buffer in step.reads)
        for step in walk(steps):
            if isinstance(step, Control) and not isinstance(step, Repeat):
                self._readers.update(view.buffer for view in (step.scalar, *step.scalar.positions()))

    def block(self, steps: list[Step]) -> list[Step]:
        done: list[Step] = []
        for step in steps:
            if isinstance(step, Control):
                done.append(step.with_blocks(self.block))
            else:
                self._add(done, step)
        return done

    def _add(self, done: list[Step], nest: Nest) -> None:
        floor = next((k for k in reversed(range(len(done))) if conflict(done[k], nest)), -1)
        wanted = {view.buffer for view in nest.pointwise if view.buffer.values is None}
        for k in reversed(range(len(done))):
            if not wanted:
                break
            earlier = done[k]
            if wanted.isdisjoint(earlier.writes):
                continue
            wanted -= earlier.writes
            can_meet = k >= floor or not any(conflict(earlier, step) for step in done[k + 1 :])
            if can_meet and isinstance(earlier, Nest) and (joined := self._joined(earlier, nest)):
                after = done[k + 1 :] if k >= floor else []
                del done[k : k + 1 + len(after)]
                self._add(done, joined)
                done.extend(after)
                return
        if _is_scalar(nest):  # cursors and clocks gather in one nest, ahead of the work that waits for them
            for k in range(max(floor, 0), len(done)):
                if isinstance(other := done[k], Nest) and _is_scalar(other) and (joined := self._joined(other, nest)):
                    done[k] = joined
                    return
        # State is written while its source is still in the cache, and that scratch is free sooner.
        is_early = _is_scalar(nest) or all(buffer.is_external for buffer in nest.writes)
        done.insert(floor + 1 if is_early else len(done), nest)

    def _joined(self, first: Nest, second: Nest) -> Nest | None:
        if first.ordered_axes or second.ordered_axes or len(first.nodes) + len(second.nodes) > _MOST_NODES:
            return None
        if first.size != second.size or len(first.reductions) + len(second.reductions) > _MOST_REDUCTIONS:
            return None
        if (pair := _aligned(first, second)) is None or not _is_pointwise(*pair):
            return None
        stored = dict(pair[0].stores)
        forward = rewriter(lambda x: stored.get(x.view, x) if isinstance(x, Load) else x)
        stores = [*pair[0].stores, *(Store(view, forward(value)) for view, value in pair[1].stores)]

        def is_read(buffer: Buffer) -> bool:
            forwarded = 1 if buffer in second.reads and buffer in first.writes else 0
            return buffer.is_external or self._readers[buffer] > forwarded

        stores = [store for store in stores if is_read(store.view.buffer)]
        if not stores or (len(stores) > _MOST_STORES and first.size > 1):
            return None
        joined = Nest(stores, second.origin if second.reductions else first.origin)
        if joined.reductions and is_long_chain(joined):
            return None
        if first.reductions and second.reductions and self._cost(joined) > 1.1 * self._cost(first, second):
            return None
        self._readers.subtract([*first.reads, *second.reads])
        self._readers.update(joined.reads)
        return joined

    def _cost(self, *nests: Nest) -> float:
        return sum(schedule(nest.coalesced(), self._target).cost for nest in nests)


def _is_scalar(nest: Nest) -> bool:
    return nest.size == 1 and not nest.reductions


def _aligned(first: Nest, second: Nest) -> tuple[Nest, Nest] | None:
    """Both over one shape, such that `second` would load where `first` stores."""
    pairs = ((s.view, view) for s in first.stores for view in second.pointwise if view.buffer is s.view.buffer)
    if first.size == 1:
        return (first, other) if (other := second.reshaped(first.shape)) else None
    stored, loaded = next(pairs)
    if stored == loaded:
        return first, second
    if other := _recast(second, loaded, stored):
        return first, other
    return (other, second) if (other := _recast(first, stored, loaded)) else None


def _recast(nest: Nest, own: View, wanted: View) -> Nest | None:
    order = wanted.order()
    reshaped = nest.transposed(own.order()).reshaped(tuple(wanted.shape[axis] for axis in order))
    return reshaped and reshaped.transposed(inverse(order))


def _is_pointwise(first: Nest, second: Nest) -> bool:
    """Whether no point of one touches what another point of the other writes."""
    for writer, reader in (first, second), (second, first):
        written = {store.view for store in writer.stores}
        if not writer.writes.isdisjoint(reader.indirect):
            return False
        if any(view.buffer in writer.writes and view not in written for view in reader.pointwise):
            return False
    return all(buffer.is_assembled for buffer in first.writes & second.writes)
