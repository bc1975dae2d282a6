"""The merged graph, and what is kept beside it."""

import jax
import numpy as np

from pulsejax._trace.graph import same_param
from pulsejax._trace.match import matches
from pulsejax._trace.sample import Sampler, Tracer


def test_a_custom_derivative_keeps_a_bounded_set_of_witnesses():
    trace = Tracer(jax.nn.relu, lambda n: [jax.ShapeDtypeStruct((n, 3), np.float32)])
    graph, _ = next(Sampler(trace, 4, 1, None, 20).regimes())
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
