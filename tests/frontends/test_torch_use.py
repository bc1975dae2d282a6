"""`from_torch` as a user meets it: arguments, weights, streams, and each refusal."""

import copy
import runpy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch_parts import Call, assert_same, assert_streams_like_torch, leaves, noise, original, stirred, torch

from pulsejax import PulsifyError, Reason, from_torch, pulsify
from pulsejax._frontends.layers import norms
from pulsejax._frontends.torch import private

pytestmark = pytest.mark.pretrained
nn, F = torch.nn, torch.nn.functional
X = noise(1, 4, 61)


def bind(fn, **parts):
    return pulsify(from_torch(Call(fn, **parts)), 4, in_axes=2).bind(X)


def test_a_spectral_model_streams():
    def enhance(self, wave):
        z = torch.stft(wave, 16, 4, window=self.window, return_complex=True)
        gains = self.out(self.gru(z.abs().mT)[0]).sigmoid().mT
        gains[:, :2] = 0
        return torch.istft(z * gains, 16, 4, window=self.window, length=wave.shape[1])

    module = stirred(
        Call(enhance, window=torch.hann_window(16), gru=nn.GRU(9, 5, batch_first=True), out=nn.Linear(5, 9))
    )
    assert assert_streams_like_torch(module, noise(2, 203), 4, 1).delay == 16


def test_a_transformer_encoder_streams_under_a_window():
    def encode(self, x):
        gap = torch.arange(len(x))[:, None] - torch.arange(len(x))
        return self.encoder(x, mask=(gap < -1) | (gap > 4))

    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2, enable_nested_tensor=False)
    model = assert_streams_like_torch(stirred(Call(encode, encoder=layers)), noise(29, 2, 4), 4, 0)
    assert (model.delay, model.max_length) == (2, None)


def test_resampling_layers_stream():
    def resample(self, x):
        x = x * (torch.arange(x.shape[2]) < torch.ones_like(x[0, 0], dtype=torch.long).sum())
        x = F.avg_pool1d(F.interpolate(x, scale_factor=3, mode="linear"), 4, 3, 1, True, False)
        return F.max_pool1d(F.interpolate(x, scale_factor=2), 3, 2, ceil_mode=True).unfold(2, 3, 1).std(3)

    assert assert_streams_like_torch(Call(resample), X, 4, 2).max_length == 2**25  # the longest mask that is summed


def test_arguments_outputs_and_weights():
    def mix(self, x, extra, *, gain, flip=False):
        y = self.conv(x.flip(1) if flip else x) * gain + self.table(extra["ids"]).mT
        return {"y": y, "more": [None, (y.argmax(1), 3)]}

    module = stirred(Call(mix, conv=nn.Conv1d(4, 2, 1), table=nn.Embedding(5, 2)))
    fn, ids = from_torch(module), np.arange(61)[None] % 5
    found = fn(X, {"ids": ids}, gain=np.float32(2), flip=True)
    expected = original(module, X, {"ids": torch.tensor(ids)}, gain=2.0, flip=True)
    assert_same([found.y, found["more"][1][0]], expected[:2])
    assert (found.more[0], found.more[1][1]) == (None, 3)

    loss = lambda fn: fn(X, {"ids": ids}, gain=2.0).y.sum()
    module(torch.tensor(X), {"ids": torch.tensor(ids)}, gain=2.0)["y"].sum().backward()
    gradients = jax.grad(loss)(fn).weights
    assert_same(
        [gradients[name] for name, _ in module.named_parameters()], leaves([x.grad for x in module.parameters()])
    )
    shifted = eqx.tree_at(lambda fn: fn.weights["conv.bias"], fn, replace_fn=lambda bias: bias + 1)
    np.testing.assert_allclose(loss(shifted) - loss(fn), 2 * 2 * 61, rtol=1e-5)


def test_the_module_is_left_as_it_was():
    def cache(self, x):
        self.scaled = self.conv.weight * 2
        self.seen.append(x)
        return self.conv(x) + self.scaled.sum()

    module = Call(cache, conv=nn.Conv1d(4, 2, 1), scaled=None, seen=[])
    before, flags = copy.deepcopy(module.state_dict()), (torch.compiler.is_compiling, torch.compiler.is_exporting)
    fn = from_torch(module)
    expected = fn(X)
    assert (module.scaled, module.seen, module.conv.weight.requires_grad) == (None, [], True)
    assert (torch.compiler.is_compiling, torch.compiler.is_exporting) == flags
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    stirred(module)
    np.testing.assert_allclose(fn(X[..., :9]), expected[..., :9], atol=1e-6)


def test_a_branch_on_the_length_is_followed():
    module = Call(lambda self, x: x * 2 if x.shape[2] % 2 else x + 1)
    for x in (X, X[..., 1:]):
        assert_same(leaves(from_torch(module)(x)), original(module, x))
    with pytest.raises(PulsifyError, match="different input lengths"):
        pulsify(from_torch(module), 4, in_axes=2).bind(X)


def test_an_exported_program_keeps_its_guards():
    conv, x = stirred(nn.Conv1d(4, 2, 3)), torch.tensor(X)
    fn = from_torch(torch.export.export(conv, (x,), dynamic_shapes=[{2: torch.export.Dim.AUTO}]))
    assert_same(leaves(fn(X[..., :9])), original(conv, X[..., :9]))
    with pytest.raises(AssertionError, match="Guard failed"):
        from_torch(torch.export.export(conv, (x,)))(X[..., :9])


def over_time(self, x):
    state, states = torch.zeros(1, 4), []
    for t in range(x.shape[2]):
        state = torch.tanh(state + x[..., t])
        states.append(state)
    return torch.stack(states, 2)


@pytest.mark.parametrize(
    ("fn", "reason", "message", "text"),
    [
        (lambda self, x: x - x.mean(2, keepdim=True), Reason.FUTURE, "end of the stream", "x.mean(2"),
        (lambda self, x: torch.special.zeta(x, 2), Reason.NO_RULE, "aten.special_zeta", "zeta(x, 2)"),
        (lambda self, x: x + torch.randn_like(x), Reason.NO_RULE, "random numbers", "randn_like"),
        (lambda self, x: F.dropout(x), Reason.NO_RULE, "random numbers", "F.dropout"),
        (lambda self, x: x if x.sum() > 0 else -x, Reason.TRACE, "depend on the input's data", "x.sum() > 0"),
        (lambda self, x: x[x > 0], Reason.TRACE, "indexing by a mask", "x[x > 0]"),
        (lambda self, x: x * self.gain.tolist()[0], Reason.TRACE, "or on a weight", "tolist"),
        (lambda self, x: x.double().cumsum(2).float(), Reason.TRACE, "jax_enable_x64", "x.double()"),
        (lambda self, x: x.long() * 2**40, Reason.TRACE, "jax_enable_x64", "2**40"),
        (lambda self, x: x * self.gain[0].add_(1), Reason.EFFECT, "writes to gain", "add_(1)"),
        (lambda self, x: x.unfold(2, 2, 2).zero_(), Reason.NO_RULE, "writes through aten.unfold", "zero_"),
        (over_time, Reason.TRACE, "Python loop", "x[..., t]"),
    ],
)
def test_refusals_name_the_users_line(fn, reason, message, text):
    with pytest.raises(PulsifyError, match=message) as caught:
        bind(fn, gain=nn.Parameter(torch.ones(2)))
    assert caught.value.reason is reason
    assert caught.value.lines[0].file == __file__
    assert text in caught.value.lines[0].text


def test_the_report_names_the_users_line():
    model = bind(lambda self, x: self.conv(x), conv=nn.Conv1d(4, 2, 5, padding=2))
    report = str(model.explain())
    assert "test_torch_use.py" in report
    assert "windows.py" not in report


def test_what_cannot_be_imported():
    with pytest.raises(PulsifyError, match=r"(?s)training mode.*\.eval\(\)"):
        from_torch(nn.Sequential(nn.Dropout()))
    with pytest.raises(PulsifyError, match="not function"):
        from_torch(lambda x: x)
    with pytest.raises(PulsifyError, match="no values on the CPU"):
        from_torch(nn.Linear(2, 2, device="meta").eval())
    with pytest.raises(PulsifyError, match=r"result\[1\] is a range"):
        bind(lambda self, x: (x, range(2)))


def test_double_precision_when_jax_has_it():
    module, x = stirred(nn.Conv1d(4, 2, 3)).double(), X.astype(np.float64)
    with pytest.raises(PulsifyError, match="weight needs 64 bits"):
        from_torch(module)
    with jax.enable_x64():
        np.testing.assert_allclose(from_torch(module)(x), original(module, x)[0], atol=1e-14)


@pytest.mark.parametrize(
    "grow",
    [
        lambda n: n * 1_000_003,
        lambda n: n.cumsum(0) * 50_000,
        lambda n: (n << 19).cumsum(0),
        lambda n: n**3,
        lambda n: (n.float() * 1e6).long(),
        lambda n: torch.stack([n, n, n], 1).prod(1),
        lambda n: torch.arange(0, 2**25 * len(n), 2**25) + 0 * n,
    ],
)
def test_an_integer_that_needs_64_bits_raises_offline_and_in_a_stream(grow):
    module = Call(lambda self, n: grow(n) % 1001)
    fn, small, large = from_torch(module), np.arange(20, dtype=np.int32), np.arange(4000, 4080, dtype=np.int32)
    model = assert_streams_like_torch(module, small, 4, 0)
    assert model.stream().engine == pulsify(jnp.abs).bind(small).stream().engine
    assert_same(leaves(jax.jit(jax.vmap(lambda n: fn(n)))(small[None])[0]), original(module, small))
    for run in (
        fn,
        eqx.filter_jit(fn),
        model.stream().push,
        lambda n: pulsify(eqx.filter_vmap(fn), 4, in_axes=1)(n[None]),
    ):
        with pytest.raises((PulsifyError, RuntimeError), match="needs 64 bits"):
            jax.block_until_ready(run(large))
    with jax.enable_x64():
        assert_streams_like_torch(module, large.astype(np.int64), 4, 0)


@pytest.mark.parametrize(
    "loop", [jax.lax.map, lambda fn, n: jax.lax.scan(lambda n, _: (fn(n) % 1001, None), n, length=2)[0]]
)
def test_integers_in_a_loop_are_checked_on_real_frames_only(loop):
    triple, n = from_torch(Call(lambda self, n: 3 * n)), np.arange(6, dtype=np.int32)
    fn = lambda n: loop(lambda n: triple(n), n)
    model = pulsify(fn, 4).bind(n)
    state, y = model.end(model.init(), np.int32([0, 1, 2**30, 2**30]), length=2, return_state=True)
    assert (y[:2].tolist(), state.flags) == (fn(n)[:2].tolist(), 0)
    with pytest.raises((PulsifyError, RuntimeError), match="needs 64 bits"):
        model.stream().push(n + 2**30)


def test_the_first_use_catches_a_wrong_layer(monkeypatch):
    monkeypatch.setattr(norms, "affine", lambda x, scale, shift: jnp.multiply(x, scale))
    pulsed = pulsify(from_torch(stirred(nn.LayerNorm(4))))
    for _ in range(2):
        with pytest.raises(PulsifyError, match="differs from the PyTorch module"):
            pulsed.bind(noise(8, 4))


def test_a_pytorch_without_the_private_names(monkeypatch):
    monkeypatch.delattr(torch._C, "_DisableTorchDispatch")
    with pytest.raises(PulsifyError, match=r"does not work with PyTorch .*_DisableTorchDispatch"):
        runpy.run_path(private.__file__)
