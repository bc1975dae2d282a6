import json
import socket
from functools import partial

import checkpoint
import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import save
from safetensors.numpy import save_file


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path, {"model_type": "toy"}, {"a.w": np.array([1.5, -2], jnp.bfloat16), "ab.w": np.int32([3])})


def refusal(*args):
    with pytest.raises(checkpoint.CheckpointError) as caught:
        checkpoint.load(*args)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def shard(folder, second, listed="model-2.safetensors"):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    save_file(second, folder / "model-2.safetensors")
    (folder / checkpoint.INDEX).write_text(json.dumps({"weight_map": {"a.w": "model-1.safetensors", "c": listed}}))


def test_a_variant_beside_the_weights_is_left_alone(folder):
    for name in ("model_ema.safetensors", "model.fp16.safetensors"):
        save_file({"a.w": np.zeros(2, np.float32)}, folder / name)
    assert checkpoint.load(folder)[1]["a.w"].tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("second", "listed", "message"),
    [
        ({"a.w": np.zeros(2)}, "model-2.safetensors", "so does another shard"),
        ({"c": np.zeros(2)}, "model-3.safetensors", "cannot read"),
        ({"c": np.zeros(2)}, "../model-2.safetensors", "in the same folder"),
        ({"c": np.zeros(2, jnp.float8_e4m3fn)}, "model-2.safetensors", "'c' as F8_E4M3"),
    ],
)
def test_shards_that_do_not_fit(folder, second, listed, message):
    shard(folder, second, listed)
    assert message in refusal(folder)


def test_floats_become_float32_and_shards_are_joined(folder):
    shard(folder, {"c": np.float16([0.25])})
    config, weights = checkpoint.load(folder, "toy")
    assert config == {"model_type": "toy"}
    found = {name: (x.dtype, x.tolist()) for name, x in weights.items()}
    assert found == {"a.w": (np.float32, [1.5, -2]), "ab.w": (np.int32, [3]), "c": (np.float32, [0.25])}
    assert checkpoint.section(weights, "a") == {"w": weights["a.w"]}


def test_missing_folder(tmp_path):
    assert "there is no folder" in refusal(tmp_path / "absent")


def test_another_model(folder):
    assert "of type 'toy', not 'mimi'" in refusal(folder, "mimi")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_or_missing_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-3])
    assert f"cannot read {folder / name}" in refusal(folder)
    (folder / name).unlink()
    assert name in refusal(folder)


def test_unreachable_hub(tmp_path, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and never listening
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        download = partial(huggingface_hub.snapshot_download, endpoint=endpoint, cache_dir=tmp_path, token=False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "someone/model is no folder, and the hub did not provide it" in refusal("someone/model")
