"""One model's weights, as its live engines need them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pulsejax._define.arrays import Array
from pulsejax._lower.program import Program
from pulsejax._runtime.planned import Planned

Arrays = tuple[np.ndarray, ...]


class Binding:
    """`weights` gives the `originals` as `program` has prepared them. Controls are combined with `shared`."""

    def __init__(
        self,
        planned: Planned,
        program: Program,
        weights: Callable[[], list[Array]],
        originals: Sequence[Array],
        shared: Sequence[Array],
    ) -> None:
        self.planned, self.program, self.weights, self.originals = planned, program, weights, originals
        self.shared = shared
        self.defaults: Arrays = tuple(np.asarray(originals[k]) for k in planned.signature.control_places)

    def changed(self, controls: Arrays, changes: Mapping[str, Any] | None) -> Arrays:
        return self.planned.signature.controls.changed(controls, changes, on_host=True)

    def arguments(self, controls: Arrays) -> list[Any]:
        """What the function itself takes for a stream with these controls, weakly typed where the defaults were."""
        signature = self.planned.signature
        arguments = list(self.originals)
        for k, x in zip(signature.control_places, controls, strict=True):
            arguments[k] = x.item() if signature.weight_types[k].weak_type and not x.ndim else x
        return arguments
