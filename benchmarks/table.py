"""Time per pulse of pulsejax and its peers: same weights, outputs checked equal, NumPy in and out."""

import argparse
import dataclasses
from pathlib import Path

import jax

from benchmarks import chart, contest, floor, options
from benchmarks.contest import OURS, Result
from benchmarks.report import micros, progress, show
from benchmarks.rows import ROWS


def line(result: Result, peers: list[str]) -> dict[str, str]:
    ratio = lambda speed_up: "" if speed_up is None else f"{speed_up:.2f}"
    times = {name: micros(seconds) for name, seconds in result.seconds.items()} | result.absent
    against_peers = {"x fastest peer": ratio(result.speed_up(True)), "Target": f"{result.row.target:g}"}
    return {
        "Model": result.row.title,
        **{name: times.get(name, "") for name in (OURS, *peers)},
        **(against_peers if options.on_cpu() else {}),
        "x fastest by hand": ratio(result.speed_up(False)),
        "Floor": micros(result.floor),
        "Over floor": ratio(result.seconds[OURS] / result.floor),
        "Of peak": f"{result.share_of_peak:.0%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the table, as PNG, SVG or PDF")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    args = options.parse(parser, ROWS)
    if args.chart and not args.chart.parent.is_dir():
        parser.error(f"there is no folder {args.chart.parent}")
    results = []
    for row in (ROWS[name] for name in args.names):
        peers = tuple(peer for peer in row.peers if jax.default_backend() in peer.backends)
        progress(row.title if peers else f"{row.title}: left out, as its peers run on a CPU only")
        if peers:
            results.append(contest.measure(dataclasses.replace(row, peers=() if args.alone else peers), args.quick))
    if not results:
        raise SystemExit("none of these rows runs on this device.")
    peers = sorted((peer for result in results for peer in result.row.peers), key=lambda peer: not peer.sets_target)
    columns = list(dict.fromkeys(peer.name for peer in peers))
    show(
        "Microseconds per push." + (" Shrunken models and pools: not figures." if args.quick else ""),
        [line(result, columns) for result in results],
    )
    print(f"Peak: {floor.peak() / 1e9:,.0f} GFLOP/s. One dispatch: {micros(floor.dispatch())} us.\n")
    for result in results:
        if result.notes:
            print(f"- {result.row.title}. {'; '.join(result.notes)}.")
    if args.chart:
        chart.draw(results, args.chart)
    if any("failed" in result.absent.values() for result in results):
        raise SystemExit("a peer failed: see above.")


if __name__ == "__main__":
    main()
