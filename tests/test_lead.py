"""A first step of its own size, as video of 1 + 4k frames needs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import normal

from pulsejax import Flag, PulsifyError, Reason, pulsify

X = normal(13, 2)


def encoder(x):
    """The first frame alone, then groups of four."""
    if len(x) % 2 == 0:
        x = x[1:]
    groups = jnp.concatenate([x[:1]] * 3 + [jnp.cumsum(x + 1, 0)]).reshape(-1, 4, 2)
    return jnp.tanh(groups.sum(1) / 4)


@pytest.fixture(scope="module")
def model():
    return pulsify(encoder, 4, lead=1, length_multiple=4, max_length=21).bind(X)


def test_no_latent_comes_late(model, tmp_path):
    assert (model.delay, model.min_length, model.max_length, model.out_length(13)) == (0, 1, 21, 4)
    stream = model.stream()
    stream.save(tmp_path / "new")
    stream = model.stream(resume=tmp_path / "new")
    pieces = [stream.push(x) for x in np.split(X, [1, 5, 8])]
    assert [len(y) for y in pieces] == [1, 1, 0, 2] and len(stream.close()) == 0
    np.testing.assert_allclose(np.concatenate(pieces), encoder(X), atol=1e-6)


def test_steps_and_the_whole_call(model):
    state, first = model.step(model.init(), X[:1])
    state, middle = jax.jit(model.step)(state, X[1:9])
    joined = np.concatenate([first, middle, model.end(state, X[9:], length=4)])
    np.testing.assert_allclose(joined[:4], encoder(X), atol=1e-6)
    np.testing.assert_allclose(model.end(model.init(), X[:5], length=1)[:1], encoder(X[:1]), atol=1e-6)
    np.testing.assert_allclose(pulsify(jnp.cumsum, 4, lead=2)(X[:, 0]), np.cumsum(X[:, 0]), atol=1e-5)


def test_lengths_count_from_the_lead(model):
    stream = model.stream()
    stream.push(X[:4])
    with pytest.raises(PulsifyError, match=r"4 frames cannot be the end.* multiple of 4, plus 1"):
        stream.close()
    with pytest.raises(PulsifyError, match="30 frames would run past max_length=21"):
        stream.push(normal(26, 2))
    assert "from 3 frames before the first" in str(model.explain())
    assert model.explain().dependence(5).tolist() == [[True] + [False] * 4, [True] * 5]


def test_misuse_is_refused(model, tmp_path):
    with pytest.raises(PulsifyError, match="lead"):
        model.step(model.init(), X[:4])
    twice = jax.jit(lambda state: model.step(model.step(state, X[:1])[0], X[:1])[0])(model.init())
    assert twice.flags == Flag.BAD_LEAD
    with pytest.raises(PulsifyError, match="lead"):
        pulsify(encoder, lead=-1)
    with pytest.raises(PulsifyError, match="put 3 frames in front") as caught:
        model.export(tmp_path / "model")
    assert caught.value.reason is Reason.NO_RULE
