"""A seeded sample of the random programs, and checks that their judge is neither blind nor jumpy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz.check import Trial
from fuzz.draw import draw
from fuzz.program import Program
from fuzz.rounding import difference
from fuzz.verdicts import Verdict
from layers import normal

from pulsejax import Reason, Report


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_streams_exactly_or_is_rightly_refused(seed):
    program, offline = draw(seed)
    verdict, detail = Trial(program, offline).verdict()
    assert verdict in (Verdict.EXACT, Verdict.REFUSED, Verdict.NOT_EXPORTED), f"{detail}\n{program}"


@pytest.mark.parametrize(
    ("reason", "verdict"), [(Reason.FUTURE, Verdict.REFUSED), (Reason.PULSE, Verdict.NEEDLESSLY_REFUSED)]
)
def test_only_a_predicted_refusal_is_right(reason, verdict):
    program = Program(["return x - x.mean(0)"], lengths=(6,), interface="stream", refusals={reason})
    assert Trial(program, jax.jit(program.function())).verdict()[0] is verdict


def test_a_dependence_that_the_report_leaves_out_is_caught(monkeypatch):
    monkeypatch.setattr(Report, "dependence", lambda self, length: np.eye(length, dtype=bool))
    program = Program(["return x + lag(x)"], lengths=(6,), interface="whole", checks_dependence=True)
    verdict, detail = Trial(program, jax.jit(program.function())).verdict()
    assert verdict is Verdict.WRONG and "output frame 1 depends on input frame 0" in detail


def accepts(fn, x, found):
    return difference([np.asarray(found)], [np.asarray(fn(jnp.asarray(x)))], fn, [x]) is None


def test_the_tolerance_follows_the_conditioning():
    x, centred = normal(24), lambda x: x - x.mean()
    assert accepts(centred, x + 1e4, centred(x))
    assert not accepts(centred, x + 1e4, centred(x) + 0.1)
    assert not accepts(centred, x, centred(x) + 1e-4)


def test_a_comparison_may_flip_only_within_rounding():
    x, above = np.float32([0.3, 0.31]), lambda x: x * 10 > 3
    assert accepts(above, x, [False, True]) and accepts(above, x, [True, True])
    assert not accepts(above, x, [False, False])


def test_a_function_may_reach_its_limit_only_within_rounding():
    x, is_saturated = np.float32([6, *range(9, 60)]), lambda x: jnp.tanh(x).astype(int)
    assert accepts(is_saturated, x, np.int32(x > 6))
    assert not accepts(is_saturated, x, np.ones(len(x), np.int32))


def test_the_judge_can_run_a_program_with_noise():
    x, noisy = normal(8), lambda x: x + jax.random.uniform(jax.random.key(0), x.shape)
    assert not accepts(noisy, x, noisy(x) + 1e-3)


def test_arithmetic_on_positions_has_no_tolerance():
    index = lambda x: ((jnp.arange(len(x)) + 2**24) * 0.5).astype(int)
    assert not accepts(index, normal(4), index(normal(4)) + 1)


def test_a_masked_nan_may_give_only_the_number_that_the_mask_means():
    x, masked = np.float32([1, np.nan, 3]), lambda x: jnp.eye(3) @ x
    assert accepts(masked, x, x)
    assert not accepts(masked, x, np.float32([1, 0, 3]))
    assert not accepts(masked, x, np.float32([2, np.nan, 3]))
