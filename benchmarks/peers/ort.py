"""ONNX Runtime on the CPU, with caches passed by hand."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import options
from benchmarks.workloads import Push, Workload


def by_hand(workload: Workload) -> dict[str, Push]:
    from benchmarks.peers import exported, torch_steps

    pushes = {}
    for step in torch_steps.forms(workload):
        with exported.onnx_file(step, workload) as path:
            found = configurations(path, workload.as_batch(workload.pieces[0]), [x.numpy() for x in step.initial], {})
        pushes |= {f"{step.form}, {name}": workload.from_batched(push) for name, push in found.items()}
    return pushes


def silero_vad(workload: Workload) -> dict[str, Push]:
    import silero

    def with_context(push: Push) -> Push:
        def push_samples(samples: np.ndarray) -> np.ndarray:
            frame[0, : silero.CONTEXT] = frame[0, -silero.CONTEXT :]
            frame[0, silero.CONTEXT :] = samples
            return push(frame)[0]

        frame = np.zeros(shape, np.float32)
        return push_samples

    shape, state = (1, silero.CONTEXT + silero.PULSE), [np.zeros((2, 1, 128), np.float32)]
    return {
        f"{file}, {name}": with_context(push)
        for file in ("silero_vad.onnx", "silero_vad_16k_op15.onnx")
        for name, push in configurations(
            silero.package_file(file), np.zeros(shape, np.float32), state, {"sr": np.array(silero.RATE)}
        ).items()
    }


def configurations(
    path: Path, example: np.ndarray, state: Sequence[np.ndarray], constants: Mapping[str, np.ndarray]
) -> dict[str, Push]:
    """The model takes `(x, *state, *constants)` and gives `(y, *state)`."""
    pushes = {}
    for threads in sorted({1, options.cores()}):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.inter_op_num_threads, settings.log_severity_level = threads, 1, 3
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        pushes[f"threads={threads}"] = plain(session, state, constants)
        pushes[f"threads={threads}, IO binding"] = bound(session, example, state, constants)
    return pushes


def plain(
    session: onnxruntime.InferenceSession, state: Sequence[np.ndarray], constants: Mapping[str, np.ndarray]
) -> Push:
    inputs, outputs = [x.name for x in session.get_inputs()], [y.name for y in session.get_outputs()]

    def push(x: np.ndarray) -> np.ndarray:
        nonlocal state
        y, *state = session.run(outputs, dict(zip(inputs, (x, *state, *constants.values()), strict=True)))
        return y

    return push


def bound(
    session: onnxruntime.InferenceSession,
    example: np.ndarray,
    state: Sequence[np.ndarray],
    constants: Mapping[str, np.ndarray],
) -> Push:
    """Two sets of state buffers take turns as input and output, so that a call binds and allocates nothing."""
    piece, y = example.copy(), plain(session, state, constants)(example)
    even, odd = ([x.copy() for x in state] for _ in range(2))
    turns = []
    for before, after in (even, odd), (odd, even):
        binding = session.io_binding()
        inputs = [onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in (piece, *before, *constants.values())]
        outputs = [onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in (y, *after)]
        for port, value in zip(session.get_inputs(), inputs, strict=True):
            binding.bind_ortvalue_input(port.name, value)
        for port, value in zip(session.get_outputs(), outputs, strict=True):
            binding.bind_ortvalue_output(port.name, value)
        turns.append((binding, inputs, outputs))  # the values keep their arrays alive
    supply = itertools.cycle(turns)

    def push(x: np.ndarray) -> np.ndarray:
        piece[...] = x
        session.run_with_iobinding(next(supply)[0])
        return y.copy()

    return push
