"""A filter of thousands of taps answers the first push, and streams as a partitioned convolution."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_streams
from jax import lax
from layers import normal, run, state_elements

from pulsejax import pulsify

TAPS = normal(4300) / 60


def reverb(x):
    return jnp.convolve(x, TAPS)


@pytest.mark.parametrize("fn", [reverb, lambda x: jnp.convolve(TAPS, x)])
def test_the_order_of_a_convolution_does_not_hold_its_output_back(fn):
    model = pulsify(fn, 64).bind(normal(100))
    assert (model.min_length, model.delay, state_elements(model)) == (1, 0, len(TAPS) - 1)


@pytest.mark.parametrize("engine", ["xla", "native"])
def test_a_live_stream_keeps_spectra_that_its_copy_makes_again_and_no_nan_spreads(engine):
    x = normal(9000)
    x[1000] = np.nan
    model = pulsify(reverb, 64).bind(x)
    assert model._program.memories
    stream = model.stream(engine=engine)
    pieces = [stream.push(x[:64]), stream.push(x[64:6000])]
    stream = copy.copy(stream)
    pieces += [stream.push(x[6000:6064]), stream.push(x[6064:]), stream.close()]
    assert len(pieces[0]) == 64
    np.testing.assert_allclose(np.concatenate(pieces), np.convolve(x, TAPS), atol=1e-5)


AWKWARD = {
    "padding that is known late": lambda x: jnp.convolve(jnp.pad(x, (2150, 2149), "reflect"), TAPS, "valid"),
    "transposed": lambda x: lax.conv_general_dilated(
        x[None, None, :], np.resize(TAPS, (1, 1, 8193)), (1,), [(8192, 0)], lhs_dilation=(2,)
    )[0, 0],
    "an infinite frame": lambda x: jnp.convolve(jnp.where(x > 3.2, np.inf, x), abs(TAPS) / 60)[: len(x)],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_pulse_by_pulse(name):
    x = normal(5000)
    assert (x > 3.2).any()
    model, expected = pulsify(AWKWARD[name], 256).bind(x), AWKWARD[name](x)
    for engine in "native", "xla":
        np.testing.assert_allclose(run(model.stream(engine=engine), x, 256), expected, atol=2e-5)


def test_channels_groups_and_gradients():
    def fn(w, x):
        return lax.conv_general_dilated(x[None], w, (1,), [(4090, 9)], None, None, ("NWC", "WIO", "NWC"), 2)[0]

    w, x = normal(4100, 2, 6) / 9, normal(700, 4)
    assert assert_streams(fn, w, x, pulse=300, in_axes=(None, 0), lengths=[700], gradients=True).delay == 9


def test_a_stream_that_was_saved_while_it_held_its_input_back_goes_on(tmp_path):
    x, model = normal(30), pulsify(lambda x: jnp.convolve(x, TAPS[:20]), 4).bind(normal(30))
    held = model.stream()
    held._ledger.add(held._ledger.accept((x[:13],)))  # as a release did for which min_length was 20
    held.save(tmp_path / "held")
    np.testing.assert_allclose(
        model.stream(resume=tmp_path / "held").close(), np.convolve(x[:13], TAPS[:20]), atol=1e-6
    )
    stream = model.stream(resume=tmp_path / "held")
    y = np.concatenate([stream.push(x[13:]), stream.close()])
    np.testing.assert_allclose(y, np.convolve(x, TAPS[:20]), atol=1e-6)
