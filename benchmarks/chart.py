"""The table as a bar chart."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contest import OURS, Result
from benchmarks.report import micros


def draw(results: Sequence[Result], path: Path) -> None:
    """A panel for each row, on its own linear scale, with the floor as a dashed line."""
    columns = min(2, len(results))
    lines = math.ceil(len(results) / columns)
    figure = Figure(figsize=(5.5 * columns, 1.9 * lines + 0.4), layout="constrained")
    for index, result in enumerate(results, 1):
        axes, names = figure.add_subplot(lines, columns, index), sorted(result.seconds, key=result.seconds.__getitem__)
        seconds = [result.seconds[name] for name in names]
        bars = axes.barh(names, seconds, color=["#d9541e" if name == OURS else "#9aa5b1" for name in names])
        axes.bar_label(bars, [micros(time) for time in seconds], padding=3)
        axes.axvline(result.floor, color="black", linestyle="--", linewidth=1)
        axes.set(title=result.row.title, xticks=[], xlim=(0, 1.2 * max(*seconds, result.floor)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Microseconds per push. Dashed: the floor.", fontsize="medium")
    figure.savefig(path, dpi=120)
