"""Mimi in PyTorch, frame by frame."""

from collections.abc import Callable

import mimi
import numpy as np
import torch

from benchmarks import options
from benchmarks.workloads import Push, Workload


def moshi(workload: Workload) -> dict[str, Push]:
    """The makers' own streaming code. It reads another checkpoint layout, so its weights are random."""
    from moshi.models.loaders import get_mimi
    from moshi.utils.compile import no_compile

    torch.manual_seed(0)
    model = get_mimi(None, num_codebooks=32)
    model.streaming_forever(1)
    return {"eager": on_numpy(no_compile()(model.encode if workload.name == "mimi-encode" else model.decode))}


def transformers(workload: Workload) -> dict[str, Push]:
    """Its decoder keeps no convolution history: it does less than streaming takes, and its output is wrong."""
    from transformers import MimiModel

    model, caches = MimiModel.from_pretrained(mimi.PRETRAINED).eval(), {}

    def encode(samples: torch.Tensor) -> torch.Tensor:
        result = model.encode(samples, use_streaming=True, **caches)
        caches.update(encoder_cache=result.encoder_cache, padding_cache=result.padding_cache)
        return result.audio_codes

    def decode(codes: torch.Tensor) -> torch.Tensor:
        result = model.decode(codes, use_cache=True, **caches)
        caches.update(decoder_cache=result.decoder_cache)
        return result.audio_values

    return {"eager": on_numpy(encode if workload.name == "mimi-encode" else decode)}


def on_numpy(step: Callable[[torch.Tensor], torch.Tensor]) -> Push:
    """`step` takes and gives [1, channels or codebooks, time]."""
    torch.set_num_threads(options.cores())

    @torch.inference_mode()
    def push(x: np.ndarray) -> np.ndarray:
        piece = torch.from_numpy(x)
        y = step(piece[None, None] if x.ndim == 1 else piece.T[None].long())[0]
        return (y.T if x.ndim == 1 else y[0]).numpy()

    return push
