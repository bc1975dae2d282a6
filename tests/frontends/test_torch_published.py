"""Models of `transformers` stream as they are."""

import jax
import numpy as np
import pytest
import synthetic
from published import CASES, transformers
from torch_parts import assert_same, assert_streams_like_torch, original, streamed

from pulsejax import from_torch, pulsify

pytestmark = pytest.mark.pretrained
DELAYS = {"encodec_encode": 8, "encodec_decode": 42, "dac_decoder": 143, "hifi_gan": 68, "wav2vec2_features": 1}


@pytest.mark.parametrize("name", CASES)
def test_streams_like_pytorch(name):
    case = CASES[name]()
    # A bound spares the search for the length at which a model stops. Mistral shows that a window needs none.
    options = case.options or {"max_length": 4096}
    model = assert_streams_like_torch(case.module, case.x, case.pulse, case.axis, *case.rest, **options)
    assert jax.tree.leaves(model.delay) == [DELAYS.get(name, 0)]


def test_mimi_with_its_weights():
    module = transformers.MimiModel.from_pretrained("kyutai/mimi")
    wave = synthetic.voice(20_000, 24_000).astype(np.float32)[None, None]
    encoder = pulsify(from_torch(module.encode), 1920, in_axes=2, max_length=40_000).bind(wave)
    (codes,), (expected,) = streamed(encoder, wave, 2), original(module.encode, wave)
    np.testing.assert_array_equal(codes, expected)
    decoder = pulsify(from_torch(module.decode), 1, in_axes=2, max_length=32).bind(codes)
    assert_same(streamed(decoder, codes, 2), original(module.decode, expected))
    assert (encoder.delay.audio_codes, decoder.delay.audio_values) == (0, 0)
