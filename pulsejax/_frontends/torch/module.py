"""A PyTorch module as a function of JAX arrays."""

import collections
import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from pulsejax import _compat
from pulsejax._errors import Line, PulsifyError, Reason
from pulsejax._frontends.compare import Comparisons
from pulsejax._frontends.imported import Fields, Imported, lacks_64_bits, narrowed, needs_x64
from pulsejax._frontends.torch.program import Program
from pulsejax._frontends.torch.record import Recorder
from pulsejax._frontends.torch.values import Value, numpy_dtype, to_numpy, to_torch, torch_dtype

_LONG_LOOP = 32  # pieces of one tensor, cut at one line
_ARRAYS = (jax.Array, np.ndarray, np.generic, torch.Tensor)


def imported(source: Any) -> Imported:
    if isinstance(source, torch.export.ExportedProgram):
        root = target = source.module()
    else:
        root, target = getattr(source, "__self__", source), source
        _check_kind(root)
    # Flags and scalars among the buffers are constants, so that Python may read them.
    stored = root.state_dict(keep_vars=True)
    named = [*root.named_parameters(), *((name, x) for name, x in root.named_buffers() if x.numel() > 1)]
    weights = {name: x for name, x in named if name in stored and (x.is_floating_point() or x.is_complex())}
    for name, x in weights.items():
        if torch.nn.parameter.is_lazy(x) or x.device.type != "cpu":
            raise PulsifyError(f"{name} has no values on the CPU.", advice="Load the weights, and call module.cpu().")
        if needs_x64(numpy_dtype(x.dtype)):
            raise lacks_64_bits(name)
    with jax.ensure_compile_time_eval():
        arrays = {name: jnp.array(to_numpy(x)) for name, x in weights.items()}
    return Imported(arrays, _Module(target, weights))


def _check_kind(root: Any) -> None:
    if not isinstance(root, torch.nn.Module):
        raise PulsifyError(
            f"from_torch takes a torch.nn.Module or one of its methods, not {type(root).__name__}.",
            advice="Put the code in the forward method of a module.",
        )
    if (training := next((name for name, module in root.named_modules() if module.training), None)) is not None:
        raise PulsifyError(
            f"{training or type(root).__name__} is in training mode, where dropout and batch norm do not stream.",
            advice="Call .eval() on the module first.",
        )


def _twin(item: Any, copies: dict[int, Any]) -> Any:
    """A copy of modules and their containers that shares all else. Whatever a call caches lands in the copy."""
    if id(item) in copies:
        return copies[id(item)]
    if isinstance(item, torch.nn.Module) and not isinstance(item, torch.jit.ScriptModule):
        twin = copies[id(item)] = object.__new__(type(item))
        vars(twin).update(_twin(vars(item), copies))
        return twin
    if isinstance(item, types.MethodType) and isinstance(item.__self__, torch.nn.Module):
        return types.MethodType(item.__func__, _twin(item.__self__, copies))
    if type(item) in (dict, collections.OrderedDict):
        twin = copies[id(item)] = type(item)()
        twin.update((key, _twin(value, copies)) for key, value in item.items())
        return twin
    if type(item) in (list, tuple, set):
        return type(item)(_twin(value, copies) for value in item)
    return item


def _without_mask_detection(layers: torch.nn.Module, name: str) -> None:
    """Unless told, these compare the mask with a triangle, element by element. That only picks a faster kernel."""
    forward = layers.forward
    position = forward.__code__.co_varnames.index(name) - 1

    def told(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= position and kwargs.get(name) is None:
            kwargs[name] = False
        return forward(*args, **kwargs)

    layers.forward = told


_DETECTS_MASKS = {torch.nn.TransformerEncoder: "is_causal", torch.nn.TransformerDecoder: "tgt_is_causal"}


def _as_pytree(result: Any, path: str = "result") -> Any:
    """The module's result in containers that JAX knows, with tensors as leaves."""
    if result is None or isinstance(result, torch.Tensor):
        return result
    if isinstance(result, (bool, int, float, complex)):
        return torch.tensor(result)
    if isinstance(result, Mapping) or dataclasses.is_dataclass(result):
        items = result.items() if isinstance(result, Mapping) else vars(result).items()
        return Fields({key: _as_pytree(value, f"{path}.{key}") for key, value in items})
    if isinstance(result, (list, tuple)):
        values = [_as_pytree(value, f"{path}[{k}]") for k, value in enumerate(result)]
        if hasattr(result, "_fields"):
            return type(result)(*values)
        return values if isinstance(result, list) else tuple(values)
    raise PulsifyError(
        f"{path} is a {type(result).__name__}, which is neither a tensor nor a container of tensors.",
        Reason.TRACE,
        advice="Return tensors only. For a cache of transformers, pass use_cache=False: the stream keeps its own.",
    )


class _Way(NamedTuple):
    """A call apart from its arrays' sizes and data."""

    tree: Any
    leaves: tuple[tuple[Any, Any], ...]  # an array's None and (rank, dtype), or another leaf's type and itself
    has_x64: bool

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        supply = iter(tensors)
        return jax.tree.unflatten(self.tree, [next(supply) if kind is None else leaf for kind, leaf in self.leaves])


class _Recording(NamedTuple):
    program: Program
    run: jax.stages.Wrapped
    out_tree: Any
    loop: tuple[Line | None, int]  # the line that cuts one tensor into the most pieces, and their number


class _Module:
    def __init__(self, target: Any, weights: dict[str, torch.Tensor]) -> None:
        self._target, self._weights = _twin(target, {}), weights
        self._recording = functools.lru_cache(maxsize=16)(self._record)
        self._comparisons = Comparisons("the PyTorch module")
        self._loops: dict[_Way, list[int]] = collections.defaultdict(list)

    def __call__(self, weights: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = [_as_array(x) if isinstance(x, _ARRAYS) else x for x in leaves]
        inputs = [x for x in leaves if isinstance(x, _ARRAYS)]
        kinds = tuple((None, (x.ndim, x.dtype)) if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
        way = _Way(tree, kinds, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        recording = self._recording(way, tuple(x.shape for x in inputs))
        if self._is_settled(way, *recording.loop) and self._comparisons.is_due(way, inputs, recording.program.largest):
            own = {name: to_numpy(x) for name, x in self._weights.items()}
            self._comparisons.run(way, recording.run, functools.partial(self._original, way), own, inputs)
        return jax.tree.unflatten(recording.out_tree, recording.run(weights, inputs))

    def _record(self, way: _Way, shapes: tuple[tuple[int, ...], ...]) -> _Recording:
        recorder, copies = Recorder(self._weights), dict[int, Any]()
        target = _twin(self._target, copies)
        for twin in copies.values():
            if type(twin) in _DETECTS_MASKS:
                _without_mask_detection(twin, _DETECTS_MASKS[type(twin)])
        dtypes = [torch_dtype(leaf[1]) for kind, leaf in way.leaves if kind is None]
        tensors = [recorder.input(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        inputs: list[Value] = [recorder.read(x) for x in tensors]
        args, kwargs = way.arguments(tensors)
        outputs, out_tree = jax.tree.flatten(_as_pytree(recorder.run(lambda: target(*args, **kwargs))))
        program = Program(recorder.weights, inputs, [recorder.read(y) for y in outputs])
        loop = next(((line, count) for (line, _), count in recorder.pieces.most_common(1)), (None, 0))
        return _Recording(program, jax.jit(program.run), out_tree, loop)

    def _original(self, way: _Way, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        args, kwargs = way.arguments([to_torch(x) for x in arrays])
        with torch.no_grad():
            return [to_numpy(y) for y in jax.tree.leaves(_as_pytree(_twin(self._target, {})(*args, **kwargs)))]

    def _is_settled(self, way: _Way, line: Line | None, count: int) -> bool:
        """False while a long Python loop may yet turn out to run over time. Raises once it has."""
        if not _compat.is_substituting():  # offline, such a loop is merely slow
            return True
        counts = self._loops[way] = [*self._loops[way][-2:], count]
        if len(set(counts)) == 3 and min(counts) >= _LONG_LOOP // 4:
            del self._loops[way]
            raise PulsifyError(
                "a Python loop takes one step for each piece of the input, so the program grows with the length.",
                Reason.TRACE,
                [line],
                "Use nn.GRU, nn.LSTM, cumsum or unfold. Or import the loop's body alone, and call it in lax.scan.",
            )
        return count < _LONG_LOOP or counts[-2:] == [count, count]


def _as_array(x: Any) -> Any:
    if isinstance(x, jax.Array):
        return x
    with jax.ensure_compile_time_eval():
        return narrowed(to_numpy(x) if isinstance(x, torch.Tensor) else np.asarray(x), "an argument")
