"""A report's figures as tables, and those as text or HTML."""

import html
import os
from collections.abc import Sequence
from typing import NamedTuple

from pulsejax._explain.figures import Figures, Hop, LineCost, Output, Place

_MOST_ROWS = 12
_WIDEST_CODE = 52


class Table(NamedTuple):
    title: str
    align: str  # "<" or ">" for each column
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def as_text(figures: Figures) -> str:
    blocks = ["\n".join(_summary(figures))]
    for title, align, header, rows in _tables(figures):
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        cells = [[f"{x:{side}{n}}" for x, side, n in zip(row, align, widths, strict=True)] for row in (header, *rows)]
        blocks.append("\n".join([title, *("  " + "  ".join(row).rstrip() for row in cells)]))
    return "\n\n".join(blocks)


def as_html(figures: Figures) -> str:
    def row(tag: str, cells: Sequence[str], align: str) -> str:
        sides = ("left" if side == "<" else "right" for side in align)
        pairs = zip(cells, sides, strict=True)
        return "<tr>" + "".join(f'<{tag} style="text-align:{s}">{html.escape(x)}</{tag}>' for x, s in pairs) + "</tr>"

    parts = ["<p>" + "<br>".join(map(html.escape, _summary(figures))) + "</p>"]
    for title, align, header, rows in _tables(figures):
        body = "".join(row("td", cells, align) for cells in rows)
        head = row("th", header, align)
        parts.append(f"<p><b>{html.escape(title)}</b></p><table><thead>{head}</thead><tbody>{body}</tbody></table>")
    return "<div>" + "\n".join(parts) + "</div>"


def label(place: Place | None) -> str:
    if place is None:
        return "(library)"
    file = os.path.basename(place.file)
    in_notebook = file.removesuffix(".py").isdigit()  # a cell's file is named by a hash
    return f"{place.function if in_notebook else file}:{place.number}"


def _code(place: Place | None) -> str:
    code = place.code if place else ""
    return code if len(code) <= _WIDEST_CODE else code[: _WIDEST_CODE - 3] + "..."


def _scaled(amount: int, base: int, units: Sequence[str]) -> str:
    power = max(k for k in range(len(units)) if k == 0 or amount >= base**k)
    return f"{amount / base**power:.{1 if power else 0}f} {units[power]}".rstrip()


def _bytes(amount: int) -> str:
    return _scaled(amount, 1024, ("B", "KiB", "MiB", "GiB"))


def _count(amount: int) -> str:
    return _scaled(amount, 1000, ("", "k", "M", "G", "T"))


def _number(x: float, sign: str = "") -> str:
    return f"{x:{sign}.2f}".rstrip("0").rstrip(".")


def _time(figures: Figures, frames: float, shown: float | None = None, sign: str = "") -> str:
    """Input frames, or `shown` in their place, and their duration."""
    text, duration = _number(frames if shown is None else shown, sign), figures.milliseconds(frames)
    return f"{text} ({_number(duration)} ms)" if duration else text


def _summary(figures: Figures) -> list[str]:
    first, *others = figures.inputs
    pulses = [f"{_time(figures, first.pulse)} of {first.name}", *(f"{x.pulse} of {x.name}" for x in others)]
    works = "any pulse" if figures.pulse_multiple == 1 else f"any multiple of {figures.pulse_multiple}"
    longest = "or more" if figures.max_length is None else f"to {figures.max_length}"
    return [
        f"Pulse: {', '.join(pulses)}; {works} would work. Length: {figures.min_length} {longest}.",
        f"State: {_bytes(figures.state_bytes)}. Work: {_count(figures.flops)} FLOPs per step.",
    ]


def _tables(figures: Figures) -> list[Table]:
    header = ("output", "frames per step", "delay", "look-ahead", "receptive field")
    tables = [Table("Outputs", "<>>>>", header, [_output_row(figures, out) for out in figures.outputs])]
    slowest = figures.slowest
    title = f"What sets the latency of {slowest.name or 'the output'}, in input frames"
    tables.append(Table(title, "<<>><", ("line", "operation", "times", "adds", "code"), _path(figures, slowest.path)))
    tables.append(Table("By source line", "<>>><", ("line", "delay", "state", "FLOPs", "code"), _lines(figures)))
    notes = [(label(note.place), note.kind, str(note.count), note.detail) for note in figures.notes]
    tables.append(Table("Notable operations", "<<><", ("line", "operation", "times", "per step"), notes))
    return [table for table in tables if table.rows]


def _output_row(figures: Figures, out: Output) -> tuple[str, ...]:
    name = out.name or "output"
    if out.latency is None:
        return name, "-", "at the end", "-", "-"
    field = "unbounded" if out.receptive_field is None else _time(figures, out.receptive_field)
    return name, str(out.rate), _time(figures, out.latency, out.delay), _time(figures, out.look_ahead or 0), field


def _path(figures: Figures, path: Sequence[Hop]) -> list[tuple[str, ...]]:
    """One row for an operation that every layer repeats."""
    added: dict[tuple[Place | None, str], list[float]] = {}
    for hop in path:
        added.setdefault((hop.place, hop.operation), []).append(hop.added)
    return [
        (label(place), operation, str(len(amounts)), _time(figures, sum(amounts), sign="+"), _code(place))
        for (place, operation), amounts in added.items()
    ]


def _lines(figures: Figures) -> list[tuple[str, ...]]:
    """The lines with the largest share of the delay, state or work, and one row for all the others."""
    delays = sum(abs(line.delay) for line in figures.lines)

    def share(line: LineCost) -> float:
        parts = (abs(line.delay), delays), (line.state_bytes, figures.state_bytes), (line.flops, figures.flops)
        return max(part / (whole or 1) for part, whole in parts)

    def costs(delay: float, state: int, flops: int) -> tuple[str, ...]:
        return (
            _time(figures, delay, sign="+") if delay else "",
            _bytes(state) if state else "",
            _count(flops) if flops else "",
        )

    rest = sorted(figures.lines, key=share, reverse=True)[_MOST_ROWS:] if len(figures.lines) > _MOST_ROWS + 1 else []
    shown = [x for x in figures.lines if x not in rest]
    rows = [(label(x.place), *costs(x.delay, x.state_bytes, x.flops), _code(x.place)) for x in shown]
    if rest:
        totals = costs(sum(x.delay for x in rest), sum(x.state_bytes for x in rest), sum(x.flops for x in rest))
        rows.append((f"{len(rest)} more", *totals, "see report.lines"))
    return rows
