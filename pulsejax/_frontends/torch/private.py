"""Everything that reaches past PyTorch's public interface."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from pulsejax._errors import PulsifyError

try:
    from torch._C import _AutoDispatchBelowADInplaceOrView, _disabled_torch_function_impl, _DisableTorchDispatch
    from torch._C import _dispatch_has_kernel_for_dispatch_key as _has_kernel
    from torch._C import _set_throw_on_mutable_data_ptr as _forbid_data_access
    from torch._decomp import core_aten_decompositions
    from torch.utils._python_dispatch import TorchDispatchMode

    _COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
    _make_wrapper = torch.Tensor._make_wrapper_subclass
    _DECOMPOSITIONS = dict(core_aten_decompositions())
except (ImportError, AttributeError) as error:
    raise PulsifyError(
        f"from_torch does not work with PyTorch {torch.__version__}: {error}.",
        advice="It is tested with PyTorch 2.13: pip install 'torch==2.13.*'",
    ) from error

Op = Any  # one overload of an operation, such as torch.ops.aten.add.Tensor

# Below autograd, operations such as `lstm` and `stft` arrive whole.
whole_operations = _AutoDispatchBelowADInplaceOrView
unrecorded = _DisableTorchDispatch
_exporting_lock = threading.RLock()


class Mode(TorchDispatchMode):
    """Hands every operation on this thread to `handle`."""

    def __init__(self, handle: Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._handle(op, args, kwargs or {})


class Hollow(torch.Tensor):
    """A CPU tensor with the shape, strides and dtype of a meta tensor, and no data."""

    __torch_function__ = _disabled_torch_function_impl

    def __new__(cls, meta: torch.Tensor, *_: Any) -> Any:
        tensor = _make_wrapper(cls, meta.shape, strides=meta.stride(), dtype=meta.dtype, device="cpu")
        _forbid_data_access(tensor)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise PulsifyError(f"{op} was given a tensor that the module kept from an earlier call, or on another thread.")


class Parameter(NamedTuple):
    name: str
    default: Any
    is_keyword: bool
    is_written: bool


@functools.cache
def parameters(op: Op) -> list[Parameter]:
    return [
        Parameter(p.name, p.default_value, p.kwarg_only, p.alias_info is not None and p.alias_info.is_write)
        for p in op._schema.arguments
    ]


def is_written(op: Op) -> bool:
    return op._schema.is_mutable


def is_composite(op: Op) -> bool:
    """Whether PyTorch itself runs `op` as other operations."""
    return _has_kernel(op.name(), _COMPOSITE)


def decomposition(op: Op) -> Callable[..., Any] | None:
    """PyTorch's own definition of `op` by other operations."""
    if is_composite(op):
        return lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)
    return _DECOMPOSITIONS.get(op)


@contextlib.contextmanager
def as_if_exporting() -> Iterator[None]:
    """Libraries skip their shortcuts on data and length under `torch.export`. Only this thread is told so."""
    thread = threading.get_ident()
    with _exporting_lock:
        originals = {name: getattr(torch.compiler, name) for name in ("is_compiling", "is_exporting")}
        for name, original in originals.items():
            setattr(torch.compiler, name, lambda original=original: threading.get_ident() == thread or original())
        try:
            yield
        finally:
            for name, original in originals.items():
                setattr(torch.compiler, name, original)
