"""tract, which pulses the convolutional and recurrent models itself. Its Python package runs on one thread."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tract

from benchmarks.peers import exported, torch_steps
from benchmarks.workloads import Push, Workload


def pulsed(workload: Workload) -> dict[str, Push]:
    step = torch_steps.STEPS[workload.name](workload, native=True).eval()
    with exported.onnx_file(step, workload, whole=True) as path:
        model = tract.onnx().load(path)
    model.set_output_fact(0, None)
    typed = model.into_model()
    typed.transform(tract.Pulse(workload.pulse, symbol="S"))
    return {"pulsed": workload.from_batched(running(typed, []))} | by_hand(workload)


def by_hand(workload: Workload) -> dict[str, Push]:
    pushes = {}
    for step in torch_steps.forms(workload):
        with exported.onnx_file(step, workload) as path:
            push = running(tract.onnx().load(path).into_model(), [x.numpy() for x in step.initial])
        pushes[f"{step.form}, caches by hand"] = workload.from_batched(push)
    return pushes


def running(model: tract.Model, caches: Sequence[Any]) -> Push:
    run = model.into_runnable().spawn_state().run

    def push(x: np.ndarray) -> np.ndarray:
        nonlocal caches
        y, *caches = run([x, *caches])  # the caches stay in tract's own tensors
        return y.to_numpy()

    return push
