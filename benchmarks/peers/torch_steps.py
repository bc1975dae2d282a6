"""The same steps by hand in PyTorch, from which the ONNX models are exported too.

`forward(x, *state)` takes [streams, frames, channels] and gives `(y, *state)`. Without a state, the WaveNet and
the GRU run over a whole sequence, which is the form that tract pulses.
"""

import math
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.models import conformer, gru, wavenet
from benchmarks.models.conformer import CONTEXT, HEAD_SIZE, HEADS
from benchmarks.models.layers import Weights
from benchmarks.peers import jax_steps
from benchmarks.workloads import Workload


class Step(torch.nn.Module):
    """With `native`, convolutions and GRUs are the library's own operators. Without, they are matrix products."""

    def __init__(self, workload: Workload, native: bool, device: str = "cpu") -> None:
        super().__init__()
        self.native, self.form = native, "conv" if native else "matmul"
        _, weights, state = jax_steps.STEPS[workload.name](workload.weights)
        tensor = lambda x: torch.tensor(np.ascontiguousarray(x), device=device)
        self.weights = jax.tree.map(tensor, self.arranged(weights))
        self.initial = [
            tensor(np.stack([self.arranged_state(k, x)] * (workload.batch or 1)))
            for k, x in enumerate(jax.tree.leaves(state))
        ]

    def arranged(self, weights: Weights) -> Weights:
        return weights

    def arranged_state(self, index: int, x: np.ndarray) -> np.ndarray:
        return x

    def kernel(self, layer: Weights) -> Weights:
        """[outputs, inputs, taps] for `conv1d`, or one matrix over the stacked taps."""
        return layer | {"w": layer["w"].T if self.native else layer["w"].reshape(-1, layer["w"].shape[-1])}

    def causal(self, layer: Weights, cache: Tensor | None, x: Tensor, dilation: int = 1) -> tuple[Any, Tensor]:
        """A convolution of three taps. If `native`, time is the last axis."""
        if cache is None:
            return None, F.conv1d(F.pad(x, (2 * dilation, 0)), layer["w"], layer["b"], dilation=dilation)
        window = torch.cat([cache, x], 2 if self.native else 1)
        if self.native:
            return window[..., -2 * dilation :], F.conv1d(window, layer["w"], layer["b"], dilation=dilation)
        taps = torch.cat([window[:, : -2 * dilation], window[:, dilation:-dilation], x], 2)
        return window[:, -2 * dilation :], dense(layer, taps)


def dense(layer: Weights, x: Tensor) -> Tensor:
    return x @ layer["w"] + layer["b"]


def norm(layer: Weights, x: Tensor) -> Tensor:
    return F.layer_norm(x, (conformer.WIDTH,), layer["w"], layer["b"])


class WaveNet(Step):
    def arranged(self, weights: Weights) -> Weights:
        pointwise = lambda layer: self.kernel(layer | {"w": layer["w"][None]})
        layers = [{"in": self.kernel(layer["in"]), "out": pointwise(layer["out"])} for layer in weights["layers"]]
        return weights | {"input": self.kernel(weights["input"]), "layers": layers}

    def arranged_state(self, index: int, x: np.ndarray) -> np.ndarray:
        return x.T if self.native else x

    def forward(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        weights, channels, skips = self.weights, 1 if self.native else 2, None
        caches: list[Any] = list(state) or [None] * len(self.initial)
        caches[0], x = self.causal(weights["input"], caches[0], x.transpose(1, 2) if self.native else x)
        for k, layer in enumerate(weights["layers"]):
            caches[k + 1], both = self.causal(layer["in"], caches[k + 1], x, wavenet.dilation(k))
            filtered, gate = both.split([wavenet.GATE] * 2, channels)
            gated, out = filtered.tanh() * gate.sigmoid(), layer["out"]
            y = F.conv1d(gated, out["w"], out["b"]) if self.native else dense(out, gated)
            residual, skip = y.split([wavenet.RESIDUAL, wavenet.SKIP], channels)
            x, skips = x + residual, skip if skips is None else skips + skip
        skips = skips.transpose(1, 2) if self.native else skips
        return dense(weights["output"], dense(weights["hidden"], skips.relu()).relu()), *caches[: len(state)]


class Gru(Step):
    def __init__(self, workload: Workload, native: bool, device: str = "cpu") -> None:
        super().__init__(workload, native, device)
        self.cells = torch.nn.ModuleList()
        for layer in self.weights["layers"] if native else []:
            self.cells.append(torch.nn.GRU(gru.WIDTH, gru.WIDTH, device=device).requires_grad_(False))
            x, h = layer["input"], layer["hidden"]
            tensors = {"weight_ih_l0": x["w"].T, "weight_hh_l0": h["w"].T, "bias_ih_l0": x["b"], "bias_hh_l0": h["b"]}
            self.cells[-1].load_state_dict(tensors)

    def arranged(self, weights: Weights) -> Weights:
        return weights | {"input": self.kernel(weights["input"])}

    def arranged_state(self, index: int, x: np.ndarray) -> np.ndarray:
        return x.T if self.native and index == 0 else x

    def forward(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        caches: list[Any] = list(state) or [None, *self.initial[1:]]
        caches[0], x = self.causal(self.weights["input"], caches[0], x.transpose(1, 2) if self.native else x)
        x = x.relu().permute(2, 0, 1) if self.native else x.relu()
        for k, layer in enumerate(self.weights["layers"], 1):
            if self.native:
                x, caches[k] = self.cells[k - 1](x, caches[k])
            else:
                sizes = [2 * gru.WIDTH, gru.WIDTH]
                gates_x, new_x = dense(layer["input"], x).split(sizes, 2)
                gates_h, new_h = dense(layer["hidden"], caches[k]).split(sizes, 2)
                reset, update = (gates_x + gates_h).sigmoid().split([gru.WIDTH] * 2, 2)
                new = (new_x + reset * new_h).tanh()
                caches[k] = x = new + update * (caches[k] - new)
        return dense(self.weights["output"], x.transpose(0, 1) if self.native else x), *caches[: len(state)]


class Conformer(Step):
    """Without `native`, the depthwise convolution is shifted multiply-adds."""

    def arranged(self, weights: Weights) -> Weights:
        def arranged_layer(layer: Weights) -> Weights:
            attention, convolution = layer["attention"], layer["convolution"]
            biases = {name: attention[name][:, None] for name in ("content_bias", "distance_bias")}
            depthwise = self.kernel(convolution["depthwise"])
            if not self.native:
                depthwise["w"] = list(depthwise["w"])
            return layer | {"attention": attention | biases, "convolution": convolution | {"depthwise": depthwise}}

        return weights | {"layers": [arranged_layer(layer) for layer in weights["layers"]]}

    def forward(self, x: Tensor, bias: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        bias, caches = F.pad(bias, (0, conformer.PULSE)), list(state)
        x, scores_bias = dense(self.weights["input"], x), bias[:, None, None]
        for k, layer in enumerate(self.weights["layers"]):
            x = x + 0.5 * self.feed_forward(layer["first"], x)
            keys, values, attended = self.attention(layer["attention"], *state[3 * k : 3 * k + 2], scores_bias, x)
            past, convolved = self.convolution(layer["convolution"], state[3 * k + 2], x := x + attended)
            x = x + convolved
            x = norm(layer["norm"], x + 0.5 * self.feed_forward(layer["second"], x))
            caches[3 * k : 3 * k + 3] = keys, values, past
        return x, bias[:, conformer.PULSE :], *caches

    def feed_forward(self, block: Weights, x: Tensor) -> Tensor:
        return dense(block["down"], F.silu(dense(block["up"], norm(block["norm"], x))))

    def attention(self, block: Weights, keys: Tensor, values: Tensor, bias: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        pulse, window = conformer.PULSE, CONTEXT + conformer.PULSE
        heads = dense(block["qkv"], norm(block["norm"], x)).reshape(-1, pulse, 3 * HEADS, HEAD_SIZE).transpose(1, 2)
        q, k, v = heads.split([HEADS] * 3, 1)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        by_content = (q + block["content_bias"]) @ keys.transpose(2, 3)
        # The skew: rows of one entry less, read from the last query's offset.
        flat = ((q + block["distance_bias"]) @ block["distances"]).reshape(-1, HEADS, pulse * (window + pulse - 1))
        by_distance = flat[..., pulse - 1 : -1].reshape(-1, HEADS, pulse, window + pulse - 2)[..., :window]
        y = ((by_content + by_distance) * (1 / math.sqrt(HEAD_SIZE)) + bias).softmax(-1) @ values
        y = dense(block["output"], y.transpose(1, 2).reshape(-1, pulse, conformer.WIDTH))
        return keys[:, :, pulse:], values[:, :, pulse:], y

    def convolution(self, block: Weights, past: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        linear, gate = dense(block["up"], norm(block["norm"], x)).split([conformer.WIDTH] * 2, 2)
        window, kernel, y = (
            torch.cat([past, linear * gate.sigmoid()], 1),
            block["depthwise"]["w"],
            block["depthwise"]["b"],
        )
        if self.native:
            y = F.conv1d(window.transpose(1, 2), kernel, y, groups=conformer.WIDTH).transpose(1, 2)
        else:
            y = sum((window[:, k : k + conformer.PULSE] * tap for k, tap in enumerate(kernel)), y)
        return window[:, conformer.PULSE :], dense(block["down"], F.silu(norm(block["inner_norm"], y)))


STEPS = {"wavenet": WaveNet, "gru": Gru, "conformer": Conformer}


def forms(workload: Workload, device: str = "cpu") -> list[Step]:
    return [STEPS[workload.name](workload, native, device).eval() for native in (True, False)]
