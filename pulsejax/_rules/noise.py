"""Random numbers: a key for each frame, or one draw whose first axis is time."""

import math

import jax
import numpy as np

from pulsejax import _compat
from pulsejax._errors import Reason
from pulsejax._index.coords import coordinates, time_axes
from pulsejax._ir.nodes import Threefry, made, traced
from pulsejax._ir.ops import Map
from pulsejax._ir.values import Need, Value, all_of
from pulsejax._plan.builder import Builder, Table
from pulsejax._rules.axes import per_frame
from pulsejax._rules.movement import item
from pulsejax._trace.graph import Eqn, param_varies
from pulsejax._trace.run import is_key

rule = Table()

_UINT32 = np.dtype(np.uint32)
_SUMMARY = "Streams under the default generator, if time is the draw's first axis or each frame has its own key."
_OTHER_WAYS = "Pass noise in as a streamed argument, or split a key inside a lax.scan over time."


@rule("random_clone random_fold_in random_seed random_unwrap random_wrap", _SUMMARY)
def _on_each_key(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    _check_generator(b, eqn, jax.threefry_partitionable.value)
    if any(x.data for x in operands):
        raise b.refusal("pulsejax cannot yet keep keys that come from the data.", Reason.NO_RULE, _OTHER_WAYS)
    return per_frame(b, eqn, operands, traced(eqn))


@rule("random_bits", _SUMMARY, knows="bit_width num_streams shape")
def _bits(b: Builder, eqn: Eqn, keys: Value) -> list[Value]:
    if not param_varies(eqn.params["shape"]):
        return _on_each_key(b, eqn, keys)
    words, dtype = _hashes(b, eqn, keys), eqn.outputs[0].dtype
    first, second = (item(b, words, len(words.shape) - 1, k) for k in range(2))
    if len(eqn.outputs) == 2 and dtype == _UINT32:
        return [first, second]
    if len(eqn.outputs) > 1:
        raise b.refusal("pulsejax cannot yet draw this many streams of bits at once.", Reason.NO_RULE, _OTHER_WAYS)
    if eqn.params["bit_width"] < 64:
        return [b.cast(b.pointwise("xor", first, second), dtype)]
    high = b.pointwise("shift_left", b.cast(first, dtype), b.scalar(32, dtype))
    return [b.pointwise("or", high, b.cast(second, dtype))]


@rule("random_split", _SUMMARY, knows="shape")
def _split(b: Builder, eqn: Eqn, keys: Value) -> list[Value]:
    if not param_varies(eqn.params["shape"]):
        return _on_each_key(b, eqn, keys)
    return per_frame(b, eqn, [_hashes(b, eqn, keys)], made("random_wrap"))


def _check_generator(b: Builder, eqn: Eqn, is_partitionable: bool) -> None:
    names = {v.dtype.name for v in (*eqn.inputs, *eqn.outputs) if is_key(v.dtype)}
    if names != {"key<fry>"} or _compat.is_partitionable(eqn.original) != is_partitionable:
        raise b.refusal(
            "pulsejax knows how a draw depends on the length only for the default generator, partitionable threefry.",
            Reason.NO_RULE,
            f"Use jax.random.key(seed) under JAX's default settings.\n{_OTHER_WAYS}",
        )


def _hashes(b: Builder, eqn: Eqn, keys: Value) -> Value:
    """Two words for each element of the result, on a last axis."""
    _check_generator(b, eqn, is_partitionable=True)
    shape, batch = eqn.outputs[0].shape, len(keys.shape)
    axis, *others = time_axes(shape)
    if keys.axes:
        raise b.refusal("pulsejax cannot yet draw a sequence from each frame's key.", Reason.NO_RULE, _OTHER_WAYS)
    if others or math.prod(shape[batch:axis]) != 1:
        raise b.refusal(
            "random numbers are counted row by row, so with time on a later axis they depend on the input's length.",
            Reason.FUTURE,
            "Draw with time as the first axis and transpose, give each row its own key with jax.vmap, or turn\n"
            "dropout off.",
        )
    words = b.add(Map((all_of(keys),), made("random_unwrap")), (*keys.shape, 2), _UINT32)
    positions = b.index(coordinates((shape[axis],))[0], (shape[axis],))
    needs = all_of(words), Need(positions, (coordinates(shape)[axis],))
    return b.add(Map(needs, Threefry(axis)), (*shape, 2), _UINT32)
