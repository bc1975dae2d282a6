"""Elements that a rule gave a meaning but no computation, such as a spectrum over all of time. None may be read."""

from collections.abc import Sequence

from pulsejax._errors import PulsifyError
from pulsejax._index.coords import at
from pulsejax._index.expr import Size, both, either
from pulsejax._index.solve import possible
from pulsejax._ir.ops import Choose, Map, View
from pulsejax._ir.values import Value, ancestors
from pulsejax._plan.maker import Maker


def check_uncomputed(b: Maker, outputs: Sequence[Value]) -> None:
    """Follow them through work on single frames, after which a slice may still leave them out."""
    spoiled: dict[Value, tuple[Size, PulsifyError]] = {}
    for value in ancestors(outputs) if b.uncomputed else ():
        found = [b.uncomputed[value]] if value in b.uncomputed else []
        for x, where, when in value.op.needs:
            if x in spoiled:
                condition, refusal = spoiled[x]
                if possible(b.given(value.shape), reads := both(when, at(condition, x.shape, where))):
                    found.append((reads, refusal))
        if found:
            spoiled[value] = either(*(when for when, _ in found)), found[-1][1]
            if value in outputs or not isinstance(value.op, (Map, Choose, View)) or spoiled[value][0] == 1:
                raise found[-1][1]
