"""The benchmarks compare like with like: every peer computes what pulsejax does."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks import flops, workloads
from benchmarks.models.layers import causal_conv
from benchmarks.rows import ROWS

NEEDS = {
    "tract": ["tract", "torch", "onnx"],
    "ONNX Runtime": ["onnxruntime", "torch", "onnx"],
    "PyTorch": ["torch"],
    "SequenceLayers": ["sequence_layers.jax"],
}
PEERS = [
    # Only the JAX steps run by default: the other runtimes take seconds to import and to export to.
    pytest.param(name, peer, id=f"{name}-{peer.name}", marks=[pytest.mark.pretrained] if peer.name in NEEDS else [])
    for name in (*workloads.MODELS, "wavenet-pool")
    for peer in ROWS[name].peers
    if "cpu" in peer.backends
]


@functools.cache
def streamed(name):
    workload = ROWS[name].load(True)
    return workload, workload.joined(workload.live())


@pytest.mark.parametrize(("name", "peer"), PEERS)
def test_peer_equals_pulsejax(name, peer):
    for package in NEEDS.get(peer.name, []):
        pytest.importorskip(package)
    workload, expected = streamed(name)
    pushes = peer.configurations(workload)
    assert pushes
    for configuration, push in pushes.items():
        assert workloads.agrees(workload.joined(push), expected), configuration


def test_the_comparison_can_fail():
    y, codes = np.linspace(-1, 1, 100), np.arange(1000)
    assert workloads.agrees(y + 5e-5, y)
    assert not workloads.agrees(y + 2e-4, y)
    assert not workloads.agrees(y[1:], y)
    assert not workloads.agrees(np.full_like(y, np.nan), y)
    assert workloads.agrees(np.maximum(codes, 4), codes)
    assert not workloads.agrees(np.maximum(codes, 5), codes)


def test_flops_count_only_real_products():
    layer, example = {"w": np.ones((3, 4, 5), np.float32), "b": np.ones(5, np.float32)}, lambda n: jnp.ones((n, 4))
    assert flops.count(causal_conv, layer, example(2)) == 2 * 4 * 5 * (1 + 2)
    assert flops.per_pulse(causal_conv, layer, example, pulse=8, after=1) == 2 * 4 * 5 * 3 * 8
    recur = lambda x: lax.scan(lambda h, frame: (h @ jnp.ones((4, 4)) + frame, h), x[0], x)
    assert flops.count(recur, example(7)) == 7 * 2 * 4 * 4
