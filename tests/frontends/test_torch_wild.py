"""Audio, signal and video modules, written as PyTorch users write them."""

import math

import pytest
from torch_parts import assert_streams_like_torch, noise, stirred, torch

pytestmark = pytest.mark.pretrained
nn, F = torch.nn, torch.nn.functional


class TasNet(nn.Module):
    """Two speakers from one mixture, with cumulative layer norm."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv1d(1, 8, 8, 4, bias=False), nn.ConvTranspose1d(8, 1, 8, 4)
        self.blocks = nn.ModuleList(nn.Conv1d(8, 8, 3, dilation=d, padding=2 * d, groups=8) for d in (1, 2))
        self.act, self.masks = nn.PReLU(), nn.Conv1d(8, 16, 1)

    def forward(self, mixture):
        w = F.relu(self.encoder(mixture.unsqueeze(1)))
        batch, channels, frames = w.size()
        count = torch.arange(channels, channels * (frames + 1), channels, dtype=w.dtype).view(1, 1, -1)
        mean = w.sum(1, keepdim=True).cumsum(-1) / count
        variance = w.pow(2).sum(1, keepdim=True).cumsum(-1) / count - mean.pow(2)
        y = (w - mean) / (variance + 1e-3).sqrt()
        for block in self.blocks:
            y = y + self.act(block(y)[:, :, : -block.padding[0]].contiguous())
        sources = torch.sigmoid(self.masks(y)).view(batch, 2, channels, frames) * w.unsqueeze(1)
        return self.decoder(sources.view(batch * 2, channels, -1)).view(batch, 2, -1)


class KeywordSpotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hamming_window(24), persistent=False)
        self.register_buffer("filters", torch.rand(17, 8) + 1)
        self.cnn = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(True), nn.MaxPool2d(2))
        self.rnn, self.head = nn.GRU(12, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, wave):
        wave = torch.cat((wave[:, :1], wave[:, 1:] - 0.97 * wave[:, :-1]), dim=1)
        power = torch.stft(wave, 32, 8, 24, self.window, return_complex=True).abs() ** 2
        mel = 10 * torch.log10(torch.clamp(power.transpose(1, 2) @ self.filters, min=1e-10))
        self.rnn.flatten_parameters()
        y, _ = self.rnn(self.cnn(mel[:, None] / 20).permute(0, 2, 1, 3).flatten(2))
        return F.log_softmax(self.head(y), dim=-1), self.head(y.mean(dim=1))


class DeepFilter(nn.Module):
    """Complex taps over three frames of a spectrum."""

    def __init__(self):
        super().__init__()
        self.rnn, self.taps = nn.LSTM(9, 6, batch_first=True), nn.Linear(6, 5 * 3 * 2)

    def forward(self, wave):
        window = torch.hann_window(16, device=wave.device).sqrt()
        spec = torch.stft(wave, 16, 8, window=window, return_complex=True).transpose(1, 2)
        b, t, _ = spec.shape
        taps = torch.view_as_complex(self.taps(self.rnn(torch.log1p(spec.abs()))[0]).tanh().view(b, t, 5, 3, 2))
        past = F.pad(spec[..., :5], (0, 0, 1, 1)).unfold(1, 3, 1)
        out = spec.clone()
        out[..., :5] = torch.einsum("btfn,btfn->btf", past, taps)
        return torch.istft(out.transpose(1, 2), 16, 8, window=window)


class Harmonics(nn.Module):
    """An additive synthesiser, driven by frames of controls."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.LeakyReLU(), nn.Linear(8, 4))

    def forward(self, controls):
        pitch = 40 * 2 ** controls[..., :1]
        levels = 2 * torch.sigmoid(self.net(controls)) ** math.log(10) + 1e-7
        ranks = torch.arange(1, 5).to(pitch)
        levels = levels * ((pitch * ranks < 200).float() + 1e-4)
        levels /= levels.sum(-1, keepdim=True)
        up = lambda x: F.interpolate(x.permute(0, 2, 1), size=x.shape[1] * 4).permute(0, 2, 1)
        phase = torch.cumsum(2 * math.pi * up(pitch) / 8000, 1)
        return (torch.sin(phase * ranks) * up(levels)).sum(-1)


class SincResampler(nn.Module):
    """From three samples to two, by polyphase filters."""

    def forward(self, wave):
        index = torch.arange(-6, 9, dtype=torch.float64)[None, None] / 3
        t = (torch.arange(0, -2, -1, dtype=torch.float64)[:, None, None] / 2 + index) * 1.9
        t = t.clamp_(-4, 4)
        kernel = (torch.sinc(t) * torch.cos(t * math.pi / 8) ** 2).to(wave.dtype)
        count, length = wave.shape
        out = F.conv1d(F.pad(wave, (6, 9))[:, None], kernel, stride=3).transpose(1, 2).reshape(count, -1)
        return out[..., : int(torch.ceil(torch.as_tensor(2 * length / 3)).long())]


class Yin(nn.Module):
    def forward(self, wave):
        frames = wave.unfold(-1, 32, 8)
        spectrum = torch.fft.rfft(frames, n=64)
        correlation = torch.fft.irfft(spectrum * spectrum.conj())[..., :16]
        energy = F.pad((frames * frames).cumsum(-1), [1, 0])
        difference = energy[..., -1:] - energy[..., :16] + energy.flip(-1)[..., :16] - 2 * correlation
        difference = difference[..., 1:]
        normalised = difference * torch.arange(1, 16) / difference.cumsum(-1).clamp_min(1e-5)
        best, lag = normalised.min(-1)
        pitch = torch.where(best < 0.8, 8000 / (lag + 1), torch.zeros_like(best))
        return F.pad(pitch, (2, 0), mode="replicate").unfold(-1, 3, 1).median(-1).values


class TemporalShift(nn.Module):
    """A video network whose frames go through 2-D convolutions as a batch."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.head = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 2)

    def forward(self, video):
        n, t, c, h, w = video.size()
        x = F.hardswish(self.stem(video.view(n * t, c, h, w)))
        y = x.view(n, t, *x.shape[1:])
        shifted = torch.zeros_like(y)
        shifted[:, :-1, :2] = y[:, 1:, :2]
        shifted[:, 1:, 2:4] = y[:, :-1, 2:4]
        shifted[:, :, 4:] = y[:, :, 4:]
        x = x + self.conv(shifted.view_as(x))
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1)).view(n, t, -1)


class VideoUpscaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.temporal, self.spatial = nn.Conv3d(2, 4, 3, padding=(0, 1, 1)), nn.Conv2d(4, 8, 1)
        self.norm, self.shuffle = nn.GroupNorm(2, 4), nn.PixelShuffle(2)

    def forward(self, x):
        first = x[:, :, :1].repeat(1, 1, 2, 1, 1)
        y = self.temporal(torch.cat([first, x], dim=2))
        y = self.shuffle(self.spatial(F.silu(self.norm(y.transpose(1, 2).flatten(0, 1)))))
        base = F.interpolate(x, scale_factor=(1, 2, 2), mode="trilinear", align_corners=False)
        return base + y.unflatten(0, (x.size(0), -1)).transpose(1, 2)


class ChunkedConformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(8, 2, batch_first=True), nn.LayerNorm(8)
        self.conv = nn.Sequential(nn.Conv1d(8, 16, 1), nn.GLU(dim=1), nn.ConstantPad1d((4, 0), 0), nn.Conv1d(8, 8, 5))
        position, rate = torch.arange(500).unsqueeze(1), torch.exp(torch.arange(0, 8, 2) * (-math.log(10000.0) / 8))
        self.register_buffer("pe", torch.stack([torch.sin(position * rate), torch.cos(position * rate)], -1).flatten(1))

    def forward(self, x):
        x = x * math.sqrt(8) + self.pe[: x.size(1)]
        chunk = torch.div(torch.arange(x.size(1), device=x.device), 4, rounding_mode="floor")
        distance = chunk.unsqueeze(1) - chunk.unsqueeze(0)
        mask = torch.zeros(x.size(1), x.size(1)).masked_fill_((distance < 0) | (distance > 2), float("-inf"))
        y = self.norm(x)
        x = x + self.attention(y, y, y, attn_mask=mask, need_weights=False)[0]
        return x + self.conv(x.transpose(1, 2)).transpose(1, 2)


class WaveUNet(nn.Module):
    """For an electrocardiogram: it pads to a whole number of strides, and trims again."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv1d(a, b, 5, padding="same") for a, b in ((2, 4), (4, 6)))
        self.up = nn.ModuleList(nn.Conv1d(a, b, 3, padding=1, padding_mode="reflect") for a, b in ((12, 4), (8, 2)))
        self.upsample = nn.Upsample(scale_factor=2, mode="linear")

    def forward(self, x):
        length, skips = x.shape[-1], []
        x = F.pad(x, (0, -length % 4))
        for layer in self.down:
            skips.append(F.leaky_relu(layer(x), 0.1, inplace=True))
            x = F.avg_pool1d(skips[-1], 2)
        for layer in self.up:
            x = layer(torch.cat([self.upsample(x), skips.pop()], 1))
            x = x + torch.sin(x) ** 2
        return x[..., :length]


CASES = [
    (TasNet, (2, 131), 8, 1),
    (KeywordSpotter, (1, 301), 16, 1),
    (DeepFilter, (1, 203), 8, 1),
    (Harmonics, (1, 23, 2), 2, 1),
    (SincResampler, (2, 100), 6, 1),
    (Yin, (1, 205), 8, 1),
    (TemporalShift, (1, 13, 3, 6, 6), 2, 1),
    (VideoUpscaler, (1, 2, 11, 4, 4), 1, 2),
    (ChunkedConformer, (1, 37, 8), 4, 1),
    (WaveUNet, (1, 2, 70), 4, 2),
]


@pytest.mark.parametrize(("kind", "shape", "pulse", "axis"), CASES, ids=[case[0].__name__ for case in CASES])
def test_streams_like_pytorch(kind, shape, pulse, axis):
    torch.manual_seed(0)
    assert_streams_like_torch(stirred(kind()), noise(*shape), pulse, axis)
