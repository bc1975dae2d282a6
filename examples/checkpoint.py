"""Read a safetensors checkpoint from a folder, or from the Hugging Face hub by name."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors

Source = str | os.PathLike[str]
Config = dict[str, Any]
Weights = dict[str, jax.Array]

INDEX = "model.safetensors.index.json"


class CheckpointError(Exception):
    """A checkpoint cannot be found or used. The message is one line."""


def locate(source: Source, patterns: list[str]) -> Path:
    """The folder `source`, or else the cached download of the hub model's files that match `patterns`."""
    if Path(source).is_dir():
        return Path(source)
    try:
        return Path(huggingface_hub.snapshot_download(os.fspath(source), allow_patterns=patterns))
    except huggingface_hub.errors.HFValidationError:
        raise CheckpointError(f"there is no folder {source}.") from None
    except Exception as error:  # the hub client also lets its HTTP library's errors through
        raise CheckpointError(f"{source} is no folder, and the hub did not provide it: {first_line(error)}") from error


def load(source: Source, model_type: str | None = None) -> tuple[Config, Weights]:
    """The contents of config.json, and the tensors by name, with floats as float32.

    A checkpoint of another `model_type` is refused before its weights are downloaded.
    """
    config = read_json(locate(source, ["config.json"]) / "config.json")
    if model_type not in (None, config.get("model_type")):
        raise CheckpointError(f"{source} holds a model of type {config.get('model_type')!r}, not {model_type!r}.")
    weights: Weights = {}
    for file in _tensor_files(source):
        tensors = read_tensors(file)
        if repeated := weights.keys() & tensors.keys():
            raise CheckpointError(f"{file} holds {min(repeated)!r}, and so does another shard.")
        weights |= tensors
    return config, weights


def _tensor_files(source: Source) -> list[Path]:
    """model.safetensors, or else the shards that its index lists. Variants such as model_ema are other weights."""
    folder = locate(source, ["model.safetensors", INDEX])
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).exists():
        raise CheckpointError(f"{source} has no model.safetensors, and no {INDEX}.")
    places = read_json(folder / INDEX).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not shards or any(Path(shard).name != shard for shard in shards):
        raise CheckpointError(f"cannot read {folder / INDEX}: its weight_map must name files in the same folder.")
    folder = locate(source, shards)
    return [folder / shard for shard in shards]


def read_json(path: Path) -> Config:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"cannot read {path}: {first_line(error)}") from error


def read_tensors(path: Path) -> Weights:
    try:
        # One tensor at a time and no memory map, so that only the result stays in memory.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            for name in file.keys():
                # Such weights mean nothing without the scales that their quantiser stored beside them.
                if (dtype := file.get_slice(name).get_dtype()).startswith(("F8_", "F6_", "F4")):
                    raise CheckpointError(f"{path} holds {name!r} as {dtype}: use a checkpoint that is not quantised.")
            return {name: _on_device(file.get_tensor(name)) for name in file.keys()}
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {first_line(error)}") from error


def section(weights: Weights, prefix: str) -> Weights:
    """The tensors whose names start with `prefix` and a dot, by the rest of their names."""
    return {name.removeprefix(f"{prefix}."): x for name, x in weights.items() if name.startswith(f"{prefix}.")}


def require(source: Source, config: Config, supported: Config) -> None:
    """Refuse a configuration that asks for a variant of the model other than the `supported` one."""
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise CheckpointError(f"{source} has {key}={config[key]!r}, but only {value!r} is implemented.")


def verify(source: Source, fn: Callable[..., Any], *args: Any) -> None:
    """Refuse a checkpoint if `fn(*args)` misses a tensor or setting, or meets a wrong shape. Computes nothing."""
    try:
        jax.eval_shape(fn, *args)
    except KeyError as error:
        raise CheckpointError(f"{source} does not fit this model: it lacks {error}.") from error
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{source} does not fit this model: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _on_device(x: np.ndarray) -> jax.Array:
    return jax.device_put(x.astype(np.float32, copy=False) if jnp.issubdtype(x.dtype, jnp.floating) else x)
