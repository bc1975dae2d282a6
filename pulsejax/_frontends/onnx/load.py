"""Read an ONNX file that may be damaged or hostile."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from pulsejax._errors import PulsifyError


def read_model(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    """A model of our own, without its external data, and the file that it came from."""
    model = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
        return model, None
    if not isinstance(source, (str, os.PathLike)):
        raise PulsifyError(f"from_onnx takes a path or an onnx.ModelProto, not {type(source).__name__}.")
    path = Path(source)
    if not path.is_file():
        raise PulsifyError(f"cannot read {path}: no such file.")
    try:
        model.ParseFromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise PulsifyError(f"cannot read {path}: it is damaged, or not an ONNX file ({error}).") from error
    return model, path


def tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor, wherever it is nested."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, content in message.ListFields():
        if field.message_type is not None:
            for item in [content] if isinstance(content, Message) else content:
                yield from tensors(item)


def embed_external_data(model: onnx.ModelProto, path: Path | None) -> None:
    """No more is read than the files hold, and no file outside the model's folder."""
    unread: dict[Path, int] = {}
    for tensor in tensors(model):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        what = f"the data of tensor {tensor.name!r}, at {entries.get('location')!r},"
        if path is None:
            raise PulsifyError(f"{what} is in a file of its own.", advice="Pass the model's path.")
        try:
            file = (path.parent / entries["location"]).resolve()
            # A download cache may link a model and its data into one other folder.
            is_inside = any(file.is_relative_to(folder) for folder in (path.parent.resolve(), path.resolve().parent))
            if not is_inside or not file.is_file():
                raise PulsifyError(f"{what} is not a file inside the model's folder.")
            size, offset = file.stat().st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            unread[file] = unread.get(file, size) - length
            if min(offset, length, size - offset - length, unread[file]) < 0:
                raise PulsifyError(f"{what} is more than that file holds.")
            with file.open("rb") as opened:
                opened.seek(offset)
                tensor.raw_data = opened.read(length)
        except PulsifyError:
            raise
        except (KeyError, ValueError, OSError, RuntimeError) as error:
            raise PulsifyError(f"{what} cannot be read: {error!r}.") from error
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


_DTYPES = {
    getattr(onnx.TensorProto, name)
    for name in "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BFLOAT16 FLOAT16 FLOAT DOUBLE".split()
}


def dtype_of(code: int) -> np.dtype:
    if code not in _DTYPES:
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        raise NotImplementedError(f"the data type {names.get(code, code)}")
    return onnx.helper.tensor_dtype_to_np_dtype(code)


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    """Its size is checked against the data that is there, before anything is allocated."""
    dtype = dtype_of(tensor.data_type)
    listed = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    held = len(tensor.raw_data) / dtype.itemsize if tensor.HasField("raw_data") else listed
    if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) != held:
        raise PulsifyError(f"tensor {tensor.name!r} declares the shape {list(tensor.dims)}, but holds {held:g} values.")
    return onnx.numpy_helper.to_array(tensor)
