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
    files = sorted(locate(source, ["model*.safetensors"]).glob("model*.safetensors"))
    if not files:
        raise CheckpointError(f"{source} has no model.safetensors.")
    return config, {name: tensor for file in files for name, tensor in read_tensors(file).items()}


def read_json(path: Path) -> Config:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"cannot read {path}: {first_line(error)}") from error


def read_tensors(path: Path) -> Weights:
    try:
        # One tensor at a time and no memory map, so that only the result stays in memory.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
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
