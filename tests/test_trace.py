"""The merged graph, and what is kept beside it."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pulsejax import PulsifyError
from pulsejax._trace import traces
from pulsejax._trace.graph import same_param
from pulsejax._trace.match import matches
from pulsejax._trace.sample import Sampler, Tracer


def sampled(fn, pulse=4, max_length=None, dtype=np.float32):
    """The first regime's domain, or the refusal, and the lengths that were traced for it."""
    lengths = []

    def avals(length):
        lengths.append(length)
        return [jax.ShapeDtypeStruct((length,), dtype)]

    try:
        domain = next(Sampler(Tracer(fn, avals), pulse, 1, max_length, 20).regimes()).domain
    except PulsifyError as refusal:
        return refusal, lengths
    return domain, lengths


def test_large_graphs_get_the_same_checks_as_small_ones():
    def deep(x):
        for _ in range(300):
            x = jax.lax.neg(x)
        return x

    (domain, small), (_, large) = sampled(jax.lax.neg), sampled(deep)
    assert (domain.shortest, domain.longest, domain.limit) == (1, np.inf, None)
    assert {n for n in small if n < 3000} == {n for n in large if n < 3000}
    assert len(small) < 36 and min(max(small), max(large)) > 2**30


@pytest.mark.parametrize(("pulse", "max_length", "longest"), [(256, None, 2048), (1, 32768, 4096)])
def test_a_numpy_mask_is_never_built_past_its_budget(pulse, max_length, longest):
    def fn(x):
        assert len(x) <= longest
        return jnp.where(np.tri(len(x), dtype=bool), x, 0).sum(1)

    domain, lengths = sampled(fn, pulse, max_length)
    assert domain.longest == max(lengths) == longest
    assert "np.tri" in domain.limit.line.text and "jax.numpy" in domain.limit.advice


def test_jaxs_local_attention_has_no_limit():
    def fn(x):
        return jax.nn.dot_product_attention(*[x[:, None, None]] * 3, local_window_size=(3, 0))

    assert sampled(fn)[0].longest == np.inf


def test_a_call_site_stays_the_same_while_python_specializes_the_function():
    trace = Tracer(lambda x: x[1:], lambda n: [jax.ShapeDtypeStruct((n,), np.float32)])
    assert len({trace(n).eqns[0].source.site[0] for n in range(5, 75)}) == 1


def test_work_outside_jax_that_grows_ends_the_domain_but_a_cold_cache_does_not(monkeypatch):
    work = []
    monkeypatch.setattr(traces, "time", types.SimpleNamespace(thread_time=lambda: sum(work)))
    domain, lengths = sampled(lambda x: work.append(len(x) * 1e-8) or x)
    assert 10**7 < domain.longest == max(lengths) < 2**24 and "outside JAX" in domain.limit.cause
    steady = jax.jit(lambda x: work.append(1.0) or x)
    assert sampled(steady, max_length=1000)[0].longest == 1000
    assert sampled(steady)[0].longest == np.inf


def test_running_out_of_memory_ends_the_domain_without_a_search():
    def fn(x):
        if len(x) > 10**6:
            raise MemoryError
        return x

    domain, lengths = sampled(fn)
    assert domain.longest == sorted(lengths)[-2] < 10**4 and "MemoryError" in domain.limit.line.text


def test_a_python_loop_over_time_is_refused_from_short_traces():
    refusal, lengths = sampled(lambda x: jnp.stack([x[t] for t in range(len(x))]), pulse=4096)
    assert "lax.scan" in refusal.advice and max(lengths) <= 1024


def test_a_half_precision_ramp_holds_only_while_it_is_exact():
    domain, _ = sampled(lambda x: x + np.arange(len(x)).astype(np.float16), dtype=np.float16)
    assert domain.longest == 2049


def test_a_custom_derivative_keeps_a_bounded_set_of_witnesses():
    trace = Tracer(jax.nn.relu, lambda n: [jax.ShapeDtypeStruct((n, 3), np.float32)])
    graph = next(Sampler(trace, 4, 1, None, 20).regimes()).graph
    (eqn,) = graph.eqns
    bound = set(eqn.originals)
    assert set(eqn.fitted) < bound and min(bound) == 1 and max(bound) > 10**7
    found = [matches(graph, trace(n), n) for n in (*range(1001, 1008), 1)]
    assert set(eqn.originals) == bound
    for match in found:
        match.record()
    assert set(eqn.originals) == bound | {1004, 1005, 1006, 1007}
    assert all(original.invars[0].aval.shape == (n, 3) for n, original in eqn.originals.items())


def test_parameters_are_compared_by_their_bits():
    assert same_param((1, float("nan")), (1, float("nan"))) and same_param(np.full(2, np.nan), np.full(2, np.nan))
    assert not same_param((0.0,), (-0.0,)) and not same_param(np.zeros(2), -np.zeros(2))
