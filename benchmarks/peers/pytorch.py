"""The hand-written PyTorch steps: eager, and on a GPU also as CUDA graphs."""

import numpy as np
import torch

from benchmarks import options
from benchmarks.peers import torch_steps
from benchmarks.workloads import Push, Workload


def eagerly(workload: Workload) -> dict[str, Push]:
    return {
        f"{step.form}, threads={threads}": workload.from_batched(eager(step, threads))
        for step in steps(workload)
        for threads in (sorted({1, options.cores()}) if options.on_cpu() else [1])
    }


def as_graphs(workload: Workload) -> dict[str, Push]:
    example = workload.as_batch(workload.pieces[0])
    return {step.form: workload.from_batched(graphed(step, example)) for step in steps(workload)}


def steps(workload: Workload) -> list[torch_steps.Step]:
    torch.backends.cudnn.allow_tf32 = False
    return torch_steps.forms(workload, "cpu" if options.on_cpu() else "cuda")


def eager(step: torch_steps.Step, threads: int) -> Push:
    state = step.initial

    @torch.inference_mode()
    def push(x: np.ndarray) -> np.ndarray:
        nonlocal state
        if torch.get_num_threads() != threads:  # the setting is global
            torch.set_num_threads(threads)
        y, *state = step(torch.from_numpy(x).to(state[0].device), *state)
        return y.cpu().numpy()

    return push


@torch.no_grad()
def graphed(step: torch_steps.Step, example: np.ndarray) -> Push:
    piece, state = torch.from_numpy(example).cuda(), [x.clone() for x in step.initial]
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):  # the libraries make their workspaces in their first calls, which cannot be captured
        for _ in range(3):
            step(piece, *state)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        y, *following = step(piece, *state)
        torch._foreach_copy_(state, following)

    def push(x: np.ndarray, keep_alive: object = (step, state)) -> np.ndarray:  # the graph holds only their addresses
        piece.copy_(torch.from_numpy(x))
        graph.replay()
        return y.cpu().numpy()

    return push
