"""Draw a report's pictures. Only this file needs matplotlib, and only once a picture is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pulsejax._explain.figures import Hop
from pulsejax._explain.tables import label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _PALE, _ORANGE, _GREY = "#3b6ea8", "#b9cfe8", "#d9611a", "#8a8a8a"
_MOST_CELLS = 72  # beyond this, lines between the cells would hide them
_MOST_LABELS = 8


def _axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: in a clone of pulsejax, run `pip install '.[plot]'`") from error
    return pyplot.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def _cells(ax: Axes, matrix: np.ndarray, colour: str, name: str) -> None:
    from matplotlib.colors import ListedColormap

    colours = ListedColormap(["white", colour])
    ax.imshow(matrix, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.fill([], [], color=colour, label=name)
    ax.locator_params(integer=True)
    for count, rule in zip(matrix.shape, (ax.axhline, ax.axvline), strict=True):
        for edge in range(1, count) if count <= _MOST_CELLS else ():
            rule(edge - 0.5, color="white", linewidth=0.6)
    ax.set(xlim=(-0.5, matrix.shape[1] - 0.5), ylim=(matrix.shape[0] - 0.5, -0.5))


def _legend(ax: Axes, columns: int = 2) -> None:
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=columns, frameon=False, fontsize="small")


def dependence(matrix: np.ndarray, arrived: np.ndarray | None, names: tuple[str, str], ax: Axes | None) -> Axes:
    """`arrived` has, for each output frame, the input frames that a stream has taken when it gives that frame."""
    ax = _axes(ax, (5.6, 5.2))
    _cells(ax, matrix, _BLUE, "needed")
    if arrived is not None:
        rows = np.repeat(np.arange(len(arrived) + 1), 2)[1:-1]
        ax.plot(np.repeat(arrived, 2) - 0.5, rows - 0.5, color=_ORANGE, label="input so far, when the frame comes out")
    ax.set(title="What each output frame depends on", ylabel=f"frame of {names[0]}", xlabel=f"frame of {names[1]}")
    _legend(ax)
    return ax


def delay(
    delays: Sequence[float], path: Sequence[tuple[int, Hop]], milliseconds: float | None, ax: Axes | None
) -> Axes:
    """`path` has each hop's place among the `delays`. `milliseconds` is the duration of one input frame."""
    ax = _axes(ax, (7.2, 4.2))
    ax.plot(delays, ".", color=_PALE, label="every stream")
    totals = [0, *(hop.total for _, hop in path)]
    steps = [0, *(at for at, _ in path), len(delays) - 1]
    ax.step(steps, [*totals, totals[-1]], where="post", color=_BLUE, label="the path that sets the latency")
    groups: dict[str, list[tuple[int, Hop]]] = {}
    for at, hop in path:
        groups.setdefault(f"{label(hop.place)} {hop.operation}", []).append((at, hop))
    added = {name: sum(hop.added for _, hop in hops) for name, hops in groups.items()}
    for k, name in enumerate(sorted(groups, key=lambda name: -abs(added[name]))[:_MOST_LABELS]):
        points = np.array([(at, hop.total) for at, hop in groups[name]])
        ax.plot(*points.T, "osD^vP*X"[k], color=f"C{k + 1}", label=f"{name}: {added[name]:+g}")
    ax.set(title="How delay builds up", xlabel="operations, in the order that they run", ylabel="delay (input frames)")
    ax.locator_params(integer=True)
    if milliseconds is not None:
        scales: Any = (lambda frames: frames * milliseconds, lambda duration: duration / milliseconds)
        ax.secondary_yaxis("right", functions=scales).set_ylabel("delay (ms)")
    _legend(ax)
    return ax


def mask(
    matrix: np.ndarray, steps: Sequence[list[tuple[int, int, int, int]]], step: int, title: str, ax: Axes | None
) -> Axes:
    """`steps` has each step's tiles, as their first key, first query, keys and queries."""
    from_corner = lambda key, query, keys, queries: (
        np.array([0, keys, keys, 0]) + key - 0.5,
        np.array([0, 0, queries, queries]) + query - 0.5,
    )
    ax = _axes(ax, (5.6, 5.6))
    _cells(ax, matrix, _PALE, "the query sees the key")
    for tile in (tile for tiles in steps for tile in tiles):
        ax.fill(*from_corner(*tile), fill=False, edgecolor=_GREY, linewidth=0.8, zorder=3)
    for k, tile in enumerate(steps[step]):
        name = None if k else f"the tile of step {step}"
        ax.fill(*from_corner(*tile), fill=False, edgecolor=_ORANGE, linewidth=2.2, zorder=4, label=name)
    ax.fill([], [], fill=False, edgecolor=_GREY, linewidth=0.8, label="other steps")
    ax.set(title=title, xlabel="key", ylabel="query")
    _legend(ax, 3)
    return ax
