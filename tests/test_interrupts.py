"""An exception at any point of a call leaves a stream right or marked broken, and spares a pool's other streams."""

import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pulsejax
from pulsejax import PulsifyError, pulsify

pytestmark = pytest.mark.usefixtures("each_engine")

ONES = np.ones(80, np.int32)


@pytest.fixture(scope="module")
def model():
    return pulsify(jnp.cumsum, 4).bind(ONES)


def interrupted(call, point):
    """`call`'s result in a list, which is empty if it was still running at the `point`th place where signals arrive."""
    places = itertools.count()

    def interrupt(frame, event, _):
        # In JAX's own code, only the way to and from a compiled program is of interest.
        code = frame.f_code
        is_watched = code.co_filename.startswith(pulsejax.__path__[0]) or code.co_filename.endswith("stages.py")
        if is_watched and event in ("call", "c_return") and not code.co_flags & inspect.CO_GENERATOR:
            if next(places) == point:
                raise KeyboardInterrupt

    def run():
        sys.setprofile(interrupt)
        try:
            result = call()
        except KeyboardInterrupt:
            return []
        finally:
            sys.setprofile(None)
        assert next(places) <= point, "the interrupt was swallowed"
        return [result]

    with ThreadPoolExecutor(1) as thread:  # JAX's settings are per thread, and an interrupt may leave one in force
        return thread.submit(run).result()


def outcome(returned, finish):
    try:
        y = np.concatenate([*returned, *finish()])
    except PulsifyError as error:
        return "broken" if "is broken" in str(error) else str(error)
    assert y.tolist() == list(range(1, len(y) + 1))
    return "right"


@pytest.mark.parametrize("size", [4, 70])
def test_an_interrupted_push(model, size):
    seen = set()
    for point in itertools.count():
        stream = model.stream()
        first = stream.push(ONES[:8])
        result = interrupted(lambda: stream.push(ONES[:size]), point)  # noqa: B023
        seen.add(outcome([first, *result], lambda: [stream.push(ONES[:8]), stream.close(check=False)]))  # noqa: B023
        if result:
            break
    assert seen == {"right", "broken"}
    assert point > 5


@pytest.mark.parametrize("call", ["steady push", "push", "open", "take over", "close", "detach"])
def test_an_interrupted_call_spares_the_pools_other_streams(model, call):
    pool = model.pool(3)
    bystander, count = pool.open(), 0

    def attempt(point):
        key, solo = pool.open(), model.stream()
        firsts = pool.push({key: ONES[:8]})[key], solo.push(ONES[:8])
        calls = {
            "steady push": lambda: pool.push({key: ONES[:4]})[key],
            "push": lambda: pool.push({key: ONES[:9]})[key],
            "open": pool.open,
            "take over": lambda: pool.open(solo),
            "close": lambda: pool.close(key),
            "detach": lambda: pool.detach(key),
        }
        result = interrupted(calls[call], point)
        if not result:
            assert outcome(firsts[1:], lambda: [solo.push(ONES[:5]), solo.close()]) == "right"
            if len(pool) > 1:
                rest = lambda: [pool.push({key: ONES[:8]})[key]]
                assert outcome(firsts[:1], rest) in (("right", "broken") if "push" in call else ("right",))
                pool.detach(key)
            assert len(pool) == 1
        return result

    for point in itertools.count():
        result = attempt(point)
        count += 4
        assert pool.push({bystander: ONES[:4]})[bystander].tolist() == list(range(count - 3, count + 1))
        if result:
            break
        for key in [pool.open(), pool.open()]:  # no slot was lost
            pool.detach(key)
    assert point > 5


def test_a_pools_first_calls_run_none_of_jaxs_python_around_its_state(model):
    pool, called = model.pool(2), set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_filename))
    try:
        pool.push({pool.open(): ONES[:8], pool.open(): ONES[:4]})
    finally:
        sys.setprofile(None)
    assert inspect.getfile(type(pool)) in called
    assert inspect.getfile(jax.stages.Compiled) not in called


def test_a_callback_that_raises_breaks_only_its_own_stream(tmp_path):
    def checked(x):
        if (x < 0).any():
            raise ValueError("negative")
        return x

    def fn(x):
        return jnp.cumsum(jax.lax.map(lambda v: jax.pure_callback(checked, v, v, vmap_method="expand_dims"), x))

    pool = pulsify(fn, 4).bind(ONES).pool(2)
    good, bad = pool.open(), pool.open()
    pool.push({good: ONES[:4], bad: ONES[:4]})
    with pytest.raises(Exception, match="negative"):
        pool.push({bad: -ONES[:4]})
    assert pool.push({good: ONES[:4]})[good].tolist() == [5, 6, 7, 8]
    for call in (lambda: pool.close(bad), lambda: pool.save(bad, tmp_path / "state"), lambda: pool.detach(bad).close()):
        with pytest.raises(PulsifyError, match="is broken"):
            call()
    assert list(tmp_path.iterdir()) == []
