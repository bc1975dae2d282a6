"""`from_onnx`: exported models against ONNX Runtime, and files that must be refused."""

import io
import re
import tracemalloc

import jax
import numpy as np
import pytest
from torch_parts import Call, assert_same, leaves, noise, stirred, streamed, torch

from pulsejax import PulsifyError, from_onnx, pulsify

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.pretrained
nn, F = torch.nn, torch.nn.functional


def exported(module, x, axis, opset=17):
    file = io.BytesIO()
    with pytest.warns(DeprecationWarning):
        axes = None if axis is None else {"x": {axis: "time"}}
        options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
        torch.onnx.export(stirred(module), (torch.tensor(x),), file, **options)
    return onnx.load_from_string(file.getvalue())


def written(body, inputs="float[T, 2] x", outputs="float[T, 2] y", opset=18):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>'
    return onnx.parser.parse_model(f"{header} graph ({inputs}) => ({outputs}) {body}")


def runtime(model, *inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {info.name: x for info, x in zip(session.get_inputs(), inputs)})


def convolutional():
    def forward(self, x):
        x = self.down(F.pad(x, (2, 1), "reflect"))
        x = F.interpolate(F.avg_pool1d(self.norm(x), 3, 1, 1), scale_factor=2, mode="linear")
        return self.up(F.interpolate(F.gelu(x), scale_factor=3))[:, :, 1:-2]

    return Call(
        forward, down=nn.Conv1d(4, 6, 4, 2), norm=nn.BatchNorm1d(6), up=nn.ConvTranspose1d(6, 2, 4, 2, groups=2)
    )


def recurrent():
    def forward(self, x):
        y, state = self.gru(self.lstm(x.permute(2, 0, 1))[0])
        return y.cumsum(0), state

    return Call(forward, lstm=nn.LSTM(4, 5, 2), gru=nn.GRU(5, 3))


def attentive():
    def forward(self, x):
        t, x = torch.arange(x.shape[2]), self.norm(x.transpose(1, 2))
        q = self.query(x).view(1, x.shape[1], 2, 2).transpose(1, 2)
        seen = (t[:, None] + 1 >= t) & (t[:, None] - t < 6)
        return (q @ x.view(1, -1, 2, 2).permute(0, 2, 3, 1)).masked_fill(~seen, -torch.inf).softmax(-1) @ q

    return Call(forward, norm=nn.LayerNorm(4), query=nn.Linear(4, 4))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "opset", "delay"), [(convolutional, 11, 19), (recurrent, 14, 0), (attentive, 17, 1)]
)
def test_streams_like_onnx_runtime(family, opset, delay, tmp_path):
    proto, x = exported(family(), noise(1, 4, 20), 2, opset), noise(1, 4, 53)
    expected = runtime(proto, x)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=64)
    model = pulsify(from_onnx(tmp_path / "model.onnx"), 4, in_axes=2).bind(x)
    assert_same(streamed(model, x, 2), expected)
    assert leaves(model.delay) == [delay]
    assert "<model.onnx>" in str(model.explain())


def test_shapes_branches_and_functions():
    proto = written(
        """<int64[1] last = {9223372036854775807}, int64[1] one = {1}, int64[1] zero = {0}, float[2] w = {2, 3}> {
            length = Shape <end = 1> (x)
            odd = Mod (length, rate)
            is_odd = Equal (odd, one)
            z = If (is_odd) <
                then_branch = a () => (float[S, 2] cut) { cut = Slice (x, one, last, zero) },
                else_branch = b () => (float[S, 2] same) { same = Identity (x) }>
            y = own.Scale (z, w)
        }
        <domain: "own", opset_import: ["": 18]> Scale (a, b) => (c) { c = Mul (a, b) }""",
        inputs="float[T, 2] x, int64[1] rate",
        outputs="float[S, 2] y",
    )
    fn, rate = from_onnx(proto), np.array([2])
    assert list(fn.weights) == ["w"]
    for x in (noise(7, 2), noise(8, 2)):
        assert_same([fn(x, rate=rate)], runtime(proto, x, rate))


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (written("{ [here] y = Det (x) }"), r"(?s)operator Det.*Det node 'here'"),
        (written("{ y = own.Relu (x) }"), "operator own.Relu"),
        (written("{ [here] y = Relu <leak = 1> (x) }"), r"(?s)attribute leak of Relu.*'here'"),
        (written("{ y = Relu (x) }", opset=99), "opset 99"),
        (written("{ y = RandomNormalLike (x) }"), "Make the noise an input"),
        (written("{ y = Cast <to = 8> (x) }"), "data type STRING"),
        (written("{ y = Add (x, missing) }"), "damaged"),
        (written("{ y = Relu (x) }", "float[16, 2] x"), r"(?s)fixed at \[16, 2\].*dynamic time axis"),
        (written("<int64[2] s = {16, 2}> { [here] y = Reshape (x, s) }"), r"(?s)fixed length.*'here'"),
        (written("{ [here] y = Softmax <axis = 0> (x) }"), r"(?s)whole future.*Softmax node 'here'"),
        (written("{ i = ArgMax <keepdims = 0> (x) [here] y = Tile (x, i) }"), r"(?s)comes from the data.*'here'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_node(proto, message):
    with pytest.raises(PulsifyError, match=message):
        pulsify(from_onnx(proto)).bind(noise(16, 2))


def test_damaged_files(tmp_path):
    whole = written("<float[2] w = {2, 3}> { y = Mul (x, w) }").SerializeToString()
    for content in (b"", b"not a model", whole[: len(whole) // 2]):
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(PulsifyError, match="damaged"):
            from_onnx(tmp_path / "model.onnx")
    with pytest.raises(PulsifyError, match="no such file"):
        from_onnx(tmp_path / "other.onnx")


def test_external_data_stays_inside_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for file in (tmp_path / "outside", folder / "inside"):
        file.write_bytes(np.float32([2, 3]).tobytes())
    (folder / "link").symlink_to(tmp_path / "outside")

    def load(**entries):
        proto = written("<float[2] w = {0, 0}> { y = Mul (x, w) }")
        tensor = proto.graph.initializer[0]
        tensor.ClearField("float_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        return from_onnx(folder / "model.onnx")

    assert load(location="inside").weights["w"].tolist() == [2, 3]
    for location in ("../outside", tmp_path / "outside", "link", "."):
        with pytest.raises(PulsifyError, match="not a file inside the model's folder"):
            load(location=location)
    for entries in ({"length": 2**50}, {"offset": -4}, {"offset": 4, "length": 8}):
        with pytest.raises(PulsifyError, match="more than that file holds"):
            load(location="inside", **entries)


def test_huge_tensors_allocate_nothing():
    declared = written("<float[2] w = {2, 3}> { y = Mul (x, w) }")
    declared.graph.initializer[0].dims[:] = [2**20, 2**20]
    computed = written("<int64[2] s = {30000, 30000}> { z = ConstantOfShape (s) n = Shape (z) y = Tile (x, n) }")
    tracemalloc.start()
    try:
        with pytest.raises(PulsifyError, match="declares the shape"):
            from_onnx(declared)
        assert jax.eval_shape(from_onnx(computed), noise(1, 2)).shape == (30000, 60000)
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


def test_the_piper_voice_speaks(tmp_path, capsys):
    import soundfile
    import speak

    speak.main([str(tmp_path / "speech.wav"), "--phonemes", "wɒt fɒks."])
    printed, (samples, rate) = capsys.readouterr().out, soundfile.read(tmp_path / "speech.wav")
    assert re.search(r"first sound: streamed \d+ ms, offline \d+ ms", printed)
    assert float(printed.split()[-1]) < 1e-4
    assert len(samples) > 0.3 * rate
    assert samples.std() > 0.01


@pytest.mark.parametrize("grow", ["z = Mul (x, x)", "f = Cast <to = 1> (x) g = Mul (f, f) z = Cast <to = 7> (g)"])
def test_an_integer_that_needs_64_bits_raises(grow):
    graph = written(f"<int64 m = {{1001}}> {{ {grow} y = Mod (z, m) }}", "int64[T] x", "int64[T] y")
    fn, x = from_onnx(graph), np.arange(9)
    stream = pulsify(fn, 4).bind(x).stream()
    np.testing.assert_array_equal(stream.push(x[:8]), runtime(graph, x[:8])[0])
    for run in fn, stream.push:
        with pytest.raises((PulsifyError, RuntimeError), match="needs 64 bits"):
            jax.block_until_ready(run(x + 50_000))
