"""Offline, each family of operations gives what PyTorch gives."""

import numpy as np
import pytest
from torch_parts import Call, assert_same, leaves, noise, original, stirred, torch

from pulsejax import from_torch

pytestmark = pytest.mark.pretrained
nn, F = torch.nn, torch.nn.functional


def each(*layers):
    return Call(lambda self, x: [layer(x) for layer in self.layers], layers=nn.ModuleList(layers))


def plain(fn):
    return Call(lambda self, x: fn(x))


def convolutions():
    with pytest.warns(FutureWarning):
        legacy = nn.utils.weight_norm(nn.Conv1d(4, 2, 3))
    return each(
        *(nn.Conv1d(4, 6, 3, 2, 2, 2, 2, padding_mode=mode) for mode in ("zeros", "reflect", "replicate", "circular")),
        nn.Conv1d(4, 2, 4, padding="same"),
        nn.ConvTranspose1d(4, 6, 5, 3, 2, 1, 2, dilation=2),
        nn.ConvTranspose1d(4, 2, 2, 3, 3),
        nn.Conv2d(2, 4, (2, 3), (1, 2), (1, 0)),
        nn.ConvTranspose2d(2, 4, 3, (2, 1), 1, (1, 0), 2),
        nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2), nn.ConvTranspose3d(3, 1, 2, 2)),
        nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(4, 2, 3), dim=1),
        nn.utils.parametrizations.weight_norm(nn.Linear(13, 2), dim=None),
        nn.utils.parametrizations.spectral_norm(nn.Conv1d(4, 2, 3)),
        legacy,
    )


def pools():
    return each(
        *(nn.MaxPool1d(3, 2, 1, dilation, ceil_mode=ceil) for dilation, ceil in ((1, False), (2, True))),
        *(nn.AvgPool1d(4, 3, 2, ceil, count) for ceil in (False, True) for count in (False, True)),
        nn.MaxPool1d(2, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.AvgPool2d((3, 2), ceil_mode=True, divisor_override=5),
        nn.Sequential(nn.Unflatten(1, (2, 2)), nn.AvgPool3d(2, 1, 1, count_include_pad=False), nn.MaxPool3d(2)),
        nn.LPPool1d(2, 3),
        nn.AdaptiveAvgPool1d(5),
        nn.AdaptiveAvgPool2d((2, 1)),
        nn.AdaptiveMaxPool2d((3, None)),
        nn.ReflectionPad1d((3, -1)),
        nn.ReplicationPad2d((0, 2, 1, 0)),
        nn.CircularPad1d(2),
        nn.ConstantPad1d((-2, 1), 1.5),
    )


def norms():
    return each(
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, affine=False, track_running_stats=False),
        nn.InstanceNorm1d(4, affine=True),
        nn.InstanceNorm1d(4, track_running_stats=True),
        nn.GroupNorm(2, 4),
        nn.LayerNorm((4, 13)),
        nn.RMSNorm(13),
        nn.LocalResponseNorm(3, 0.5),
        plain(lambda x: (F.normalize(x), x.norm(1, 2), x.std(1), torch.var_mean(x, 2, correction=0), x.norm())),
    )


def activations():
    names = """CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish RReLU ReLU ReLU6 SELU
        SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Dropout Dropout1d AlphaDropout""".split()
    others = nn.PReLU(4), nn.GELU("tanh"), nn.GLU(1), nn.Softplus(3, 1), nn.Softmax(1), nn.LogSoftmax(2)
    return each(*(getattr(nn, name)() for name in names), *others, nn.Threshold(0.1, 2))


def recurrences():
    cells = Call(
        lambda self, x: (self.gru(x[0]), self.lstm(x[0]), self.rnn(x[0], x[1, :, :3])),
        gru=nn.GRUCell(13, 3),
        lstm=nn.LSTMCell(13, 3),
        rnn=nn.RNNCell(13, 3),
    )
    return each(
        nn.GRU(13, 3, 2, bidirectional=True, batch_first=True),
        nn.LSTM(13, 5, 2, proj_size=2, bias=False),
        nn.RNN(13, 3, nonlinearity="relu", bidirectional=True),
        Call(lambda self, x: self.lstm(x[0], (x[1, :1, :3], x[1, 1:2, :3])), lstm=nn.LSTM(13, 3)),
        cells,
    )


def attention():
    def attend(self, x):
        x = x.mT
        q, hidden = x.unflatten(2, (2, 2)).transpose(1, 2), x[0, :, :1] + x[1, :, 0] > 0.5
        hidden[3] = True
        return (
            F.scaled_dot_product_attention(q, q[:, :1], q[:, 1:], ~hidden, enable_gqa=True),
            F.scaled_dot_product_attention(q[:, :, :5], q, q, is_causal=True, scale=2.0),
            self.heads(x, x, x, key_padding_mask=x[..., 0] > 0.6),
            self.layer(x, nn.Transformer.generate_square_subsequent_mask(13), is_causal=True),
            torch.cdist(x, x.flip(1) + 1, 1),
            torch.cdist(x, x.repeat(1, 2, 1) + 1),
            torch.einsum("bic,bjc->bij", x, x),
            torch.baddbmm(x[..., :1], x, x.mT, beta=2, alpha=3),
        )

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return Call(attend, heads=nn.MultiheadAttention(4, 2, batch_first=True), layer=layer)


def spectra():
    def transform(x):
        wave, window = x.flatten(1), torch.hann_window(12)
        z = torch.stft(wave, 16, 4, 12, window, return_complex=True)
        both = torch.stft(
            wave, 9, 3, window=torch.ones(9), center=False, onesided=False, normalized=True, return_complex=True
        )
        return (
            *(z, z.abs(), z.conj() * z.flip(1), (z * 2j).imag, torch.view_as_real(z), torch.polar(x.abs(), x).angle()),
            *(torch.istft(z * z.abs(), 16, 4, 12, window, length=length) for length in (None, 47, 55)),
            torch.istft(both, 9, 3, window=torch.ones(9), center=False, normalized=True, return_complex=True),
            torch.fft.irfft(torch.fft.rfft(x, 16, norm="ortho"), dim=1),
            torch.fft.fftshift(torch.fft.fft2(x)) + torch.fft.fftfreq(13),
            torch.view_as_complex(x[..., :2].contiguous()).exp(),
            x * torch.kaiser_window(13) * torch.linspace(0, 1, 13, dtype=torch.float64).cos().float(),
        )

    return plain(transform)


def resampling():
    def resample(x):
        image = x[None]
        sizes = [{"scale_factor": factor} for factor in (3, 41, 0.5, 1.7)] + [{"size": 20}, {"size": 5}]
        return (
            *(F.interpolate(x, mode=mode, **size) for size in sizes for mode in ("nearest", "nearest-exact", "linear")),
            F.interpolate(x, 30, mode="linear", align_corners=True),
            F.interpolate(x, 4, mode="area"),
            *(F.interpolate(image, scale_factor=(2, 1.5), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
            F.fold(F.unfold(image, (2, 3), (1, 2), 1, 2), (4, 13), (2, 3), (1, 2), 1, 2),
            x.unfold(2, 4, 3),
            x.unfold(1, 2, 1),
            F.pixel_unshuffle(F.pixel_shuffle(x.transpose(0, 1), 2), 2),
        )

    return plain(resample)


def indexing():
    def pick(x):
        index, best = x.argsort(2)[..., :3], x.argmax(1)
        return (
            *(x[:, [0, -1], 1::3], x[0, :, None, -2], x[:, torch.arange(4) > 1], x[[0, 1], :, [3, 2]], x[..., 20:]),
            *(x.gather(2, index), x.scatter(2, index, 1.0), x.scatter_add(2, index, x), x.index_select(1, best[0])),
            *(F.one_hot(best, 4), F.embedding(best, x[0]), x.topk(2), x.median(2), x.max(1), x.cummax(2), x.cumsum(1)),
            *(x.roll(2, 2), x.tril(1), x.triu(-1), x.repeat_interleave(2, 1), x.chunk(3, 2), x.unbind(1), x.diff()),
            *(x.diagonal(1, 1, 2), torch.stack([x, x], -1), x.index_add(1, best[0, :4], x), x.logsumexp((0, 2))),
        )

    return plain(pick)


def promotion():
    def mix(x):
        n = (x * 9).long()
        return (
            *(n / 2, n // 4, n % -3, n.fmod(3), n.div(4, rounding_mode="trunc"), n * 0.5, n**2, 2**x, 1 - x, n << 1),
            *((x > 0) + (x > 1), (x > 0).sum(1), (x > 0) * 3, n > 1.5, n.clamp(-1.5, 2), n.to(torch.int8) * 100),
            *(x.round(), x.type_as(n), x.bool(), torch.where(x > 0, n, 0.5), x.add(n, alpha=2), n.sqrt(), n & 5),
            *(x.lerp(x.exp(), 0.3), x.addcmul(x, x, value=2), x.log().nan_to_num(), x.sign(), x.new_full((2,), 3)),
            *(x > torch.tensor(0.1, dtype=torch.float64), x.half().float(), torch.arange(1, 2, 0.25), n.any(2)),
        )

    return plain(mix)


def writes():
    def write(x):
        y = x.clone()
        early, row = y[:, :, :5], y.transpose(0, 2)[3]
        y[0, 1:3] += 1
        row.mul_(2)
        y.view(8, 13)[5, ::2] = 7
        y[y < -0.5] = 0
        y[:, [0, 2], 1] = x[:, :2, 0]
        y.chunk(2, 1)[1].relu_()
        y.permute(1, 2, 0)[0].masked_fill_(x[:, 0].T > 0, 3)
        copy = y.mT.reshape(2, 52)
        copy.zero_()
        z = torch.complex(x, x)
        z.imag[0] = 5
        total = torch.tensor([1.0, 2.0])
        total += x[:, 0, 0]
        torch.add(total, 1, out=total)
        lifted = x.exp()
        lifted.unsqueeze_(0).transpose_(1, 2)
        x.diagonal(0, 1, 2).fill_(9)
        return y, early, row, copy, z, total, lifted, x

    return plain(write)


FAMILIES = [
    convolutions,
    pools,
    norms,
    activations,
    recurrences,
    attention,
    spectra,
    resampling,
    indexing,
    promotion,
    writes,
]


@pytest.mark.filterwarnings(
    "ignore:Using padding='same'", "ignore:LSTM with projections", "ignore:The length of signal"
)
@pytest.mark.parametrize("family", FAMILIES)
def test_gives_what_pytorch_gives(family):
    torch.manual_seed(0)
    module, x = stirred(family()), noise(2, 4, 13)
    assert_same(leaves(from_torch(module)(x)), original(module, x))
    np.testing.assert_array_equal(x, noise(2, 4, 13))
