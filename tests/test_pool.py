"""Pools: every stream gives the result of its solo run."""

import functools
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from layers import attend, attentive, normal, positions, rnn, run

from pulsejax import PulsifyError, pulsify

X = normal(400, 4)


def fn(x):
    return rnn(attentive(x))


@functools.cache
def model():
    return pulsify(fn, 4).bind(X)


@functools.cache
def shared_pool():
    return model().pool(3)


def offline(x):
    return np.asarray(jax.jit(fn)(x)) if len(x) else x


class Tenants(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.streams, self.gone = shared_pool(), {}, [-1]

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.streams)))

    @rule(poisoned=st.booleans())
    def open(self, poisoned):
        if len(self.streams) == 3:
            with pytest.raises(PulsifyError, match="full"):
                self.pool.open()
        else:
            key = self.pool.open()
            self.streams[key] = {"x": normal(400, 4, seed=key) * (np.nan if poisoned else 1), "fed": 0, "ys": []}

    @precondition(lambda self: self.streams)
    @rule(sizes=st.lists(st.sampled_from([None, 0, 1, 4, 4, 7, 13]), min_size=3, max_size=3))
    def push_some_and_pause_others(self, sizes):
        pieces = {k: s["x"][s["fed"] :][:n] for (k, s), n in zip(self.streams.items(), sizes) if n is not None}
        results = self.pool.push(pieces)
        assert results.keys() == pieces.keys()
        for key, y in results.items():
            self.streams[key]["fed"] += len(pieces[key])
            self.streams[key]["ys"].append(y)

    @precondition(lambda self: self.streams)
    @rule(data=st.data(), unknown=st.booleans())
    def push_something_bad(self, data, unknown):
        pieces = dict.fromkeys(self.streams, X[:5]) | ({self.gone[-1]: X} if unknown else {self.pick(data): X[:, :3]})
        with pytest.raises(PulsifyError, match="key" if unknown else "shape"):
            self.pool.push(pieces)

    @precondition(lambda self: self.streams)
    @rule(data=st.data(), way=st.sampled_from(["file", "live", "live then file"]))
    def move_out_and_back(self, data, way):
        key = self.pick(data)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "state"
            self.pool.save(key, path)
            stream = self.pool.detach(key)
            if way == "live then file":
                stream.save(path)
            self.streams[self.pool.open(stream if way == "live" else path)] = self.streams.pop(key)
        self.gone.append(key)

    @precondition(lambda self: self.streams)
    @rule(data=st.data())
    def close(self, data):
        self.finish(self.pick(data))

    def finish(self, key):
        s = self.streams.pop(key)
        self.gone.append(key)
        rest = s["x"][s["fed"] : s["fed"] + (3 - s["fed"]) % 25]  # few distinct lengths, so few offline programs
        s["ys"] += [self.pool.push({key: rest})[key], self.pool.close(key)]
        np.testing.assert_allclose(np.concatenate(s["ys"]), offline(s["x"][: s["fed"] + len(rest)]), atol=1e-4)

    def teardown(self):
        for key in list(self.streams):
            self.finish(key)
        assert len(self.pool) == 0


TestTenants = Tenants.TestCase
TestTenants.settings = settings(max_examples=40, stateful_step_count=25)


def test_threads_share_a_pool():
    pool = shared_pool()

    def serve(seed):
        key, x = pool.open(), normal(53, 4, seed=seed)
        ys = [pool.push({key: x[t : t + 3]})[key] for t in range(0, 53, 3)]
        return abs(np.concatenate([*ys, pool.close(key)]) - offline(x)).max()

    with ThreadPoolExecutor(3) as threads:
        assert max(threads.map(serve, range(6))) < 1e-4


@pytest.mark.usefixtures("each_engine")
def test_a_stream_that_sets_a_flag_costs_its_neighbour_nothing():
    def padded(x, valid):
        i, j = positions(x)
        return attend(x, valid[None] & (abs(i - j) < 2), -1e9)

    x, valid = X[:12], np.ones(12, bool)
    pool = pulsify(padded, 4).bind(x, valid).pool(2)
    good, bad = pool.open(), pool.open()
    ys = pool.push({good: (x, valid), bad: (x, ~valid)})
    assert len(ys[bad]) == 0
    with pytest.raises(PulsifyError, match="saw no key"):
        pool.push({good: (x, valid), bad: (x, valid)})
    np.testing.assert_allclose(np.concatenate([ys[good], pool.close(good)]), padded(x, valid), atol=1e-5)


def test_rows_of_a_batched_state_reset_and_hold():
    m = model()
    step, first = jax.jit(jax.vmap(m.step)), jax.vmap(lambda _: m.init())(np.arange(3))
    earlier, _ = step(first, np.full((3, 4, 4), np.nan))
    later, _ = step(earlier, X[:12].reshape(3, 4, 4))
    mixed = jax.jit(lambda: m.reset(m.hold(later, earlier, np.arange(3) == 1), np.arange(3) == 2))()
    expected = jax.tree.map(lambda a, b, c: np.stack([a[0], b[1], c[2]]), later, earlier, first)
    chex.assert_trees_all_equal(mixed, expected)


def serve_all(pool):
    xs = {pool.open(): normal(28 + 25 * (k % 2), 4, seed=k) for k in range(pool.size)}
    pushes = [pool.push({key: x[t : t + 6] for key, x in xs.items()}) for t in range(0, 53, 6)]
    for key, x in xs.items():
        np.testing.assert_allclose(
            np.concatenate([*(ys[key] for ys in pushes), pool.close(key)]), offline(x), atol=1e-4
        )


def test_a_mesh_shards_the_slots_with_no_communication():
    pool = model().pool(7, jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b")))
    serve_all(pool)
    assert all(
        len(x.sharding.device_set) == 4 and x.addressable_shards[0].data.shape[0] == 2 for x in pool._batched.state
    )
    programs = "".join(step.as_text() for step in pool._batched._steps.values())
    assert not any(word in programs for word in ("all-gather", "all-reduce", "all-to-all", "collective"))
    np.testing.assert_allclose(run(pool.detach(pool.open()), X[:28], 5), offline(X[:28]), atol=1e-4)


HOST = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import test_pool
pool = test_pool.model().pool(6, jax.sharding.Mesh(jax.devices(), ("streams",)))
test_pool.serve_all(pool)
print("served", pool.size, "on", jax.local_device_count(), "of", jax.device_count())
"""


def test_two_hosts_each_serve_their_own_slots():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}

    def host(rank):
        command = [sys.executable, "-c", HOST, address, str(rank)]
        return subprocess.run(command, cwd=Path(__file__).parent, env=env, capture_output=True, text=True, timeout=240)

    with ThreadPoolExecutor(2) as threads:
        for size, result in zip((4, 2), threads.map(host, range(2))):
            assert f"served {size} on 2 of 4" in result.stdout, result.stderr
