"""The constants that depend on a stream's own controls. They live in its state, and are made when those change."""

from collections.abc import Sequence
from typing import NamedTuple

from pulsejax._ir.ops import Map
from pulsejax._ir.values import Value, ancestors, frame_size
from pulsejax._trace.run import is_key


class Controls(NamedTuple):
    given: Sequence[Value]  # the arguments
    followers: frozenset[Value]  # those, and every constant that depends on them
    derived: Sequence[Value]  # the followers that the state holds. A step makes the others that it reads from these.
    shared: Sequence[Value]  # what `derived` is made from besides: the same for every stream


def following(given: Sequence[Value], values: Sequence[Value]) -> frozenset[Value]:
    """`given`, and those of `values` that depend on them. Operands come first."""
    found = set(given)
    for x in values if given else ():
        if not found.isdisjoint(x.operands):
            found.add(x)
    return frozenset(found)


def find_controls(given: Sequence[Value], values: Sequence[Value], roots: Sequence[Value]) -> Controls:
    followers = following(given, [x for x in values if not x.timed])
    read = [x for x in (*roots, *(x for value in values if value.timed for x in value.operands)) if x in followers]
    derived = [x for x in ancestors(read, through=_is_left_to_steps) if x in followers and not _is_left_to_steps(x)]
    shared = [x for x in ancestors(derived, through=followers.__contains__) if x not in followers]
    return Controls(given, followers, derived, shared)


def _is_left_to_steps(x: Value) -> bool:
    """A broadcast would only make the state larger, and NumPy cannot hold a random key."""
    if not isinstance(x.op, Map):
        return False
    spreads = x.op.moves and len(x.operands) == 1 and frame_size(x.shape) > frame_size(x.operands[0].shape)
    return spreads or x.dtype is None or is_key(x.dtype)
