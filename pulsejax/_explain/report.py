"""The report that `model.explain()` returns."""

from __future__ import annotations

import bisect
import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pulsejax._errors import PulsifyError
from pulsejax._explain import costs, memory, plots, reach, relation, tables
from pulsejax._explain.attention import attentions, scores_of
from pulsejax._explain.figures import Figures, Hop, Input, Note, Output
from pulsejax._explain.latency import Rise, delay_of, delay_paths
from pulsejax._explain.links import Links, links_of, rate_of
from pulsejax._index.expr import INF, evaluate
from pulsejax._ir.listing import listing
from pulsejax._ir.ops import is_skew
from pulsejax._ir.values import Value, ancestors
from pulsejax._lower.attention import nest_attention
from pulsejax._lower.flat.graphs import Unsupported
from pulsejax._plan.plan import Plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEWEST_FRAMES_DRAWN, _MOST_FRAMES_DRAWN = 24, 4096


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Figures):
    """Where a model's delay, state and work come from. Print it, show it in a notebook, or read its fields.

    An `output` or `input` is chosen by its position or its name. A `length` is in frames of the first input.
    """

    _plan: Plan = dataclasses.field(compare=False)
    _links: Links = dataclasses.field(compare=False)
    _paths: dict[Value, tuple[Rise, ...]] = dataclasses.field(compare=False)
    _blank: int  # the units of T that come before the stream's first frame

    def __repr__(self) -> str:
        return tables.as_text(self)

    def _repr_html_(self) -> str:
        return tables.as_html(self)

    def as_dict(self) -> dict[str, Any]:
        """Every figure, in types that `json.dumps` takes."""
        figures = Figures(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Figures)})
        return dataclasses.asdict(figures) | {"pulse": self.pulse, "state_bytes": self.state_bytes, "flops": self.flops}

    def listing(self) -> str:
        """One step as text: its buffers, and each tile with the operation that makes it."""
        plan = self._plan
        names = {x: port.name for x, port in zip(plan.inputs, self.inputs, strict=True)}
        return listing(nest_attention(plan, plan.step(plan.tick())), plan.state_shapes, names)

    def dependence(self, length: int, output: int | str = 0, input: int | str = 0) -> np.ndarray:
        """A boolean `[output frames, input frames]` matrix: which may depend on which, for any weights and data."""
        y = self._plan.outputs[_chosen("output", output, [out.name for out in self.outputs])]
        x = self._plan.inputs[_chosen("input", input, [port.name for port in self.inputs])]
        blank = relation.frames_at(x, self._blank)
        return relation.dependence(self._links, y, x, self._units(length))[:, blank:]

    def plot_dependence(
        self, length: int | None = None, output: int | str = 0, input: int | str = 0, ax: Axes | None = None
    ) -> Axes:
        """Draw the input frames that each output frame needs, and those that have arrived when it comes out."""
        out = self.outputs[_chosen("output", output, [out.name for out in self.outputs])]
        port = self.inputs[_chosen("input", input, [port.name for port in self.inputs])]
        if length is None:
            length = self._drawn_length(2 * (out.receptive_field or 0), 2 * (out.latency or 0))
        matrix, arrived = self.dependence(length, output, input), None
        if not matrix.size:
            raise PulsifyError(f"there is nothing to draw: {length} input frames give no output frame.")
        if out.rate is not None and out.delay is not None:
            steps = (np.arange(len(matrix)) + out.delay) // out.rate + 1
            arrived = np.minimum(steps * port.pulse - self._blank * port.pulse // self._plan.pulse, matrix.shape[1])
        return plots.dependence(matrix, arrived, (out.name or "the output", port.name), ax)

    def plot_delay(self, output: int | str | None = None, ax: Axes | None = None) -> Axes:
        """Draw how delay builds up on the way to an output: by default, the slowest."""
        if output is None:
            output = self.outputs.index(self.slowest) if self.outputs else 0
        y = self._plan.outputs[_chosen("output", output, [out.name for out in self.outputs])]
        streams = [x for x in ancestors([y]) if x in self._paths]
        order, unit = [x.number for x in streams], self._unit
        rises = self._paths.get(y if y.axes else max(streams, key=lambda x: delay_of(self._plan, x), default=y), ())
        path = [(bisect.bisect_left(order, rise.cause.number), _hop(rise, unit)) for rise in rises]
        return plots.delay([float(delay_of(self._plan, x) * unit) for x in streams], path, self.milliseconds(1), ax)

    def plot_mask(self, layer: int = 0, length: int | None = None, ax: Axes | None = None) -> Axes:
        """Draw the mask of an attention layer, counted from the input, with the tile that each step computes."""
        if not (layers := attentions(self._plan)):
            raise PulsifyError("there is no mask to draw: this model has no attention over time.")
        value, _, queries, keys = attention = layers[_chosen("layer", layer, range(len(layers)))]
        if length is None:
            window = sum(span.size for span in keys if not isinstance(span.start, int))
            length = self._drawn_length(2 * window * self.pulse / queries.size)
        matrix = relation.mask(attention, self._units(length))
        if not matrix.size:
            raise PulsifyError(f"there is nothing to draw: {length} input frames give no query.")
        steps = []
        for step in range(-(-(len(matrix) + max(self._plan.delays.delay[value], 0)) // queries.size)):
            query, *starts = (evaluate(span.start, {self._plan.tick().clock.atom: step}) for span in (queries, *keys))
            steps.append([(key, query, span.size, queries.size) for key, span in zip(starts, keys, strict=True)])
        title = f"{tables.label(costs.place_of(value.line))}: {attention.tile} per step"
        return plots.mask(matrix, steps, 2 * len(steps) // 3, title, ax)

    @property
    def _unit(self) -> int:
        return self.pulse // self._plan.pulse

    def _units(self, length: int) -> int:
        domain, longest = self._plan.domain, self.max_length or INF
        if not isinstance(length, numbers.Integral) or not self.min_length <= length <= longest:
            raise PulsifyError(f"length must be an integer from {self.min_length} to {longest}, not {length!r}.")
        if length % self._unit or not domain.fits(int(length) // self._unit + self._blank):
            nearest = (domain.nearest(-(-length // self._unit) + self._blank, 1) - self._blank) * self._unit
            raise PulsifyError(f"a stream of this model cannot have length {length}. Try {nearest}.")
        return int(length) // self._unit + self._blank

    def _drawn_length(self, *wishes: float) -> int:
        """A length that shows a few steps, and as many frames as wished if that is not too many."""
        frames = min(max(*wishes, 6 * self.pulse, _FEWEST_FRAMES_DRAWN), _MOST_FRAMES_DRAWN)
        frames = max(frames, 2 * self.pulse, self.min_length + self._blank * self._unit)
        domain = self._plan.domain
        units = domain.nearest(math.ceil(frames / self.pulse) * self._plan.pulse, 1)
        units = units if units <= self._plan.longest else domain.nearest(int(self._plan.longest), -1)
        return self._unit * (units - self._blank)


def explain(
    plan: Plan,
    inputs: Sequence[tuple[str, int]],
    outputs: Sequence[str],
    sample_rate: float | None = None,
    obstacle: Unsupported | None = None,
    blank: int = 0,
) -> Report:
    """`inputs` has each streamed input's name and its frames per unit of T, and `outputs` each output's name."""
    if sample_rate is not None and not (isinstance(sample_rate, numbers.Real) and 0 < sample_rate < INF):
        raise PulsifyError(f"sample_rate must be a positive number of frames per second, not {sample_rate!r}.")
    unit, links, owners = inputs[0][1], links_of(plan), memory.owners(plan)
    paths, reaches = delay_paths(plan, links), reach.input_reach(plan, links, unit)

    def describe(name: str, y: Value) -> Output:
        if not y.axes:
            return Output(name)
        delay = plan.delays.emitted[y]
        return Output(
            name,
            rate=plan.delays.rate(y),
            delay=delay,
            latency=float(delay * unit / rate_of(y)),
            look_ahead=reach.look_ahead(reaches[y]),
            receptive_field=reach.receptive_field(reaches[y]),
            path=tuple(_hop(rise, unit) for rise in paths[y] if delay),
        )

    notes = list(costs.notes(plan, owners))
    if blank:
        notes.append(Note(None, "lead", f"delays count from {blank * unit} frames before the first", 1))
    return Report(
        inputs=tuple(Input(name, frames * plan.pulse) for name, frames in inputs),
        outputs=tuple(describe(name, y) for name, y in zip(outputs, plan.outputs, strict=True)),
        lines=tuple(costs.line_costs(plan, paths.values(), owners, unit)),
        notes=(*notes, *([_engine_note(obstacle)] if obstacle else [])),
        pulse_multiple=plan.pulse_multiple * unit,
        min_length=(plan.domain.shortest - blank) * unit,
        max_length=None if plan.longest == INF else (int(plan.longest) - blank) * unit,
        sample_rate=None if sample_rate is None else float(sample_rate),
        _plan=plan,
        _links=links,
        _paths=paths,
        _blank=blank,
    )


def _engine_note(obstacle: Unsupported) -> Note:
    return Note(costs.place_of(next(iter(obstacle.lines), None)), "XLA only", obstacle.problem.rstrip("."), 1)


def _hop(rise: Rise, unit: int) -> Hop:
    name = "attention" if scores_of(rise.cause) else "diag_gather" if is_skew(rise.cause) else rise.cause.name
    return Hop(costs.place_of(rise.cause.line), name, float(rise.added * unit), float(rise.total * unit))


def _chosen(what: str, choice: Any, names: Sequence[Any]) -> int:
    if isinstance(choice, str) and choice in names:
        return names.index(choice)
    if isinstance(choice, numbers.Integral) and -len(names) <= int(choice) < len(names):
        return int(choice)
    named = "".join(f", or {name!r}" for name in names if isinstance(name, str) and name)
    raise PulsifyError(f"there is no {what} {choice!r}. Give a position below {len(names)}{named}.")
