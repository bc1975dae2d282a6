"""The rows of the table: a workload, its peers, and how much faster than them pulsejax aims to be."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable

from benchmarks import workloads
from benchmarks.workloads import Push, Workload

POOL = 64


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    function: str  # in benchmarks.peers; imported late, since its package may be missing
    sets_target: bool = True  # the others only have to be no faster than pulsejax
    backends: tuple[str, ...] = ("cpu",)
    unchecked: str = ""  # why its output cannot be compared

    def configurations(self, workload: Workload) -> dict[str, Push]:
        return pkgutil.resolve_name(f"benchmarks.peers.{self.function}")(workload)


@dataclasses.dataclass(frozen=True)
class Row:
    title: str
    load: Callable[[bool], Workload]
    target: float
    peers: tuple[Peer, ...]


_BY_HAND = (
    Peer("JAX by hand", "jitted:by_hand", sets_target=False, backends=("cpu", "gpu")),
    Peer("PyTorch", "pytorch:eagerly", sets_target=False, backends=("cpu", "gpu")),
    Peer("PyTorch, CUDA graph", "pytorch:as_graphs", sets_target=False, backends=("gpu",)),
)
_ORT = Peer("ONNX Runtime", "ort:by_hand")
_TRACT = Peer("tract", "tract_runs:pulsed")
_MOSHI = Peer("moshi", "mimi_ports:moshi", unchecked="random weights")
_TRANSFORMERS = Peer("transformers", "mimi_ports:transformers")
_LAYERS = Peer("SequenceLayers", "layered:by_layers", sets_target=False)


def _pool(name: str, quick: bool) -> Workload:
    return workloads.own(name, quick, batch=4 if quick else POOL)


ROWS = {
    "wavenet": Row("WaveNet, pulse 8", workloads.LOADERS["wavenet"], 5, (_TRACT, _ORT, *_BY_HAND, _LAYERS)),
    "silero": Row("Silero VAD", workloads.silero_vad, 3, (Peer("ONNX Runtime", "ort:silero_vad"),)),
    "mimi-encode": Row("Mimi encode", functools.partial(workloads.mimi_codec, "encode"), 2, (_MOSHI, _TRANSFORMERS)),
    "mimi-decode": Row(
        "Mimi decode",
        functools.partial(workloads.mimi_codec, "decode"),
        2,
        (
            _MOSHI,
            dataclasses.replace(_TRANSFORMERS, unchecked="it keeps no convolution history, so its output is wrong"),
        ),
    ),
    "gru": Row("Conv and GRU, pulse 1", workloads.LOADERS["gru"], 1.75, (_TRACT, _ORT, *_BY_HAND)),
    "conformer": Row(
        "Conformer, pulse 8",
        workloads.LOADERS["conformer"],
        2,
        (Peer("tract", "tract_runs:by_hand"), _ORT, *_BY_HAND),
    ),
    "wavenet-pool": Row(f"WaveNet, pool of {POOL}", functools.partial(_pool, "wavenet"), 1.5, (_ORT, *_BY_HAND)),
    "conformer-pool": Row(f"Conformer, pool of {POOL}", functools.partial(_pool, "conformer"), 1.5, (_ORT, *_BY_HAND)),
}
