"""Time a pulse through each export, after checking it, beside `Stream.push`."""

import argparse
import ctypes
import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import pulsejax
from benchmarks import engines, options, timing, workloads
from benchmarks.report import micros, progress, show

# Each call pushes the same piece many times, so that Python's share vanishes.
CALLER = """
#include "model.h"
int repeat(void *stream, const void *input, void *output, int times) {
    int count = 0;
    while (times--) if (model_push(stream, &input, MODEL_PULSE, &output, &count)) return -1;
    return count;
}
"""


def from_c(folder: Path, result: np.ndarray) -> Callable[..., np.ndarray]:
    (folder / "caller.c").write_text(CALLER)
    subprocess.run(
        ["cc", "-O2", "-fPIC", "-shared", "caller.c", "model.o", "-lm", "-o", "model.so"], cwd=folder, check=True
    )
    library = ctypes.CDLL(str(folder / "model.so"))
    memory = np.empty(library.model_size() + 64, np.uint8)
    stream = memory[-memory.ctypes.data % 64 :].ctypes
    library.model_reset(stream)
    return lambda piece, times=1: result[: library.repeat(stream, piece.ctypes, result.ctypes, times)].copy()


def in_onnx_runtime(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.cores()
    session = onnxruntime.InferenceSession(path, settings)
    assert json.loads(session.get_modelmeta().custom_metadata_map["in_axes"]) == [0]
    names = [x.name for x in session.get_inputs()]
    state = [np.zeros(x.shape, x.type[7:-1].replace("float", "float32")) for x in session.get_inputs()[1:]]

    def push(piece: np.ndarray) -> np.ndarray:
        y, *state[:], _ = session.run(None, dict(zip(names, [piece, *state], strict=True)))
        return y

    return push


def compare(name: str, subject: engines.Subject, folder: Path, quick: bool) -> dict[str, str]:
    pieces = np.split(subject.example(subject.warm_up * subject.pulse), subject.warm_up)
    model = pulsejax.pulsify(subject.fn, subject.pulse).bind(pieces[0])
    _, to_library = timing.timed(lambda: model.export_library(folder))
    _, to_onnx = timing.timed(lambda: model.export_onnx(folder / "model.onnx"))
    stream = model.stream()
    expected = [stream.push(piece) for piece in pieces]
    library, runtime = from_c(folder, np.empty_like(expected[-1])), in_onnx_runtime(folder / "model.onnx")
    for push in library, runtime:
        if not workloads.agrees(np.concatenate([push(piece) for piece in pieces]), np.concatenate(expected)):
            raise SystemExit(f"an export of {name} differs from its stream.")
    times = max(int(0.005 / timing.mean_time(lambda: library(pieces[0]), 0.01)), 1)
    calls = {
        "stream": lambda: stream.push(pieces[0]),
        "c": lambda: library(pieces[0], times),
        "onnx": lambda: runtime(pieces[0]),
    }
    seconds = timing.race(calls, timing.rounds(quick))
    return {
        "Model": name,
        "`Stream.push`": micros(seconds["stream"]),
        "From C": micros(seconds["c"] / times),
        "ONNX Runtime": micros(seconds["onnx"]),
        "`export_library`, s": f"{to_library:.1f}",
        "`export_onnx`, s": f"{to_onnx:.1f}",
    }


def main() -> None:
    names = [name for name in engines.SUBJECTS if "pool" not in name]
    default = ["wavenet", "silero", "gru", "conformer", "a1", "a2-3", "enhancer"]
    args, rows = options.parse(argparse.ArgumentParser(description=__doc__), names, default), []
    for name in args.names:
        for subject in engines.SUBJECTS[name](args.quick):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(compare(name, subject, Path(folder), args.quick))
            progress(", ".join(rows[-1].values()))
    show("Microseconds per pulse.", rows)


if __name__ == "__main__":
    main()
