"""What a function can read apart from its array arguments, so that a plan is not reused after that has changed."""

import gc
import hashlib
import marshal
import operator
import sys
import types
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from pulsejax._trace.graph import same_param
from pulsejax._trace.match import same_array
from pulsejax._trace.source import is_users

_MOST_OBJECTS = 2**16
_MOST_VALUES = 64
_PRINTED = (int, float, complex, str, bytes, range, np.generic, np.dtype)
_OPAQUE = (jax.Array, types.ModuleType, types.CodeType, types.FrameType, type(jax.tree_util.default_registry))


class Surroundings:
    """The objects reachable from `roots`: by closures, containers, attributes, and the globals of the user's code."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._objects = list(roots)  # held, so that none of their addresses is used again
        self._checksums: dict[int, int] = {}
        seen: set[int] = set()
        for x in self._objects:  # which grows meanwhile
            if len(self._objects) > _MOST_OBJECTS:
                break
            if id(x) not in seen:
                seen.add(id(x))
                self._objects += _parts(x)
                if isinstance(x, np.ndarray) and x.flags.writeable and not x.dtype.hasobject:
                    self._checksums[id(x)] = zlib.crc32(np.ravel(x, "K").view(np.uint8).data)

    def is_same(self, earlier: "Surroundings") -> bool:
        """True only if nothing has been replaced. Surroundings too large to list may always have changed."""
        ours, theirs = self._objects, earlier._objects
        return len(ours) == len(theirs) <= _MOST_OBJECTS and all(map(operator.is_, ours, theirs))

    def was_overwritten(self, earlier: "Surroundings") -> bool:
        """Whether a NumPy array changed in place. No trace can show that, since the plan holds the same array."""
        return any(self._checksums.get(key, checksum) != checksum for key, checksum in earlier._checksums.items())

    def digest(self) -> str | None:
        """The same in another process that runs the same code on the same values. None if some cannot be seen."""
        if len(self._objects) > _MOST_OBJECTS or any(map(_is_ours, self._objects)):
            return None
        try:
            return hashlib.sha256(repr([self._content(x) for x in self._objects]).encode()).hexdigest()
        except (RuntimeError, ValueError):  # an array that was donated or lies on other hosts, or generated code
            return None

    def _content(self, x: Any) -> object:
        if isinstance(x, types.FunctionType):
            return marshal.dumps(x.__code__, 2)  # later formats depend on reference counts
        if isinstance(x, (np.ndarray, jax.Array)):
            is_plain = not isinstance(x, jax.core.Tracer) and isinstance(x.dtype, np.dtype) and not x.dtype.hasobject
            values = np.asarray(x).tobytes() if is_plain and x.size <= _MOST_VALUES else self._checksums.get(id(x))
            return x.shape, x.dtype, values
        if isinstance(x, _PRINTED):
            return x if type(x) is not int else hex(x)
        return x.__qualname__ if isinstance(x, type) else type(x).__qualname__


class Callback:
    """A callback as a parameter. Each trace makes its own, and two are equal if they can read the same values."""

    def __init__(self, fn: object) -> None:
        self._fn = fn

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Callback):
            return False
        pairs, seen = [(self._fn, other._fn)], set()
        for a, b in pairs:  # which grows meanwhile
            if a is not b and (id(a), id(b)) not in seen:
                seen.add((id(a), id(b)))
                ours, theirs = ([] if isinstance(x, jax.core.Tracer) else _parts(x) for x in (a, b))
                if not _looks_alike(a, b) or len(ours) != len(theirs) or len(pairs) > _MOST_OBJECTS:
                    return False
                if not _only_reports(a):
                    pairs += zip(ours, theirs, strict=True)
        return True


def _looks_alike(a: Any, b: Any) -> bool:
    """Apart from what they hold."""
    if isinstance(a, jax.core.Tracer) and isinstance(b, jax.core.Tracer):
        return (a.shape, a.dtype) == (b.shape, b.dtype)
    if type(a) is not type(b):
        return False
    if isinstance(a, (np.ndarray, jax.Array)):
        return a.shape == b.shape and same_array(a, b)
    if isinstance(a, types.FunctionType):
        return a.__code__ is b.__code__
    return not isinstance(a, _PRINTED) or same_param(a, b)


def _only_reports(x: Any) -> bool:
    """Equinox's run-time errors hold the stack of their trace, which differs from one trace to the next."""
    return isinstance(x, types.FunctionType) and x.__module__ == "equinox._errors"


def _is_ours(x: Any) -> bool:
    return type(x).__module__.startswith("pulsejax.")


def _parts(x: Any) -> list[Any]:
    if isinstance(x, types.FunctionType):
        parts = [x.__closure__, x.__defaults__, x.__kwdefaults__, *vars(x).values()]
        return parts + _globals(x) if is_users(x.__code__.co_filename) else parts
    if isinstance(x, _OPAQUE) or _is_ours(x) or type(x).__module__.startswith("logging"):
        return []
    if isinstance(x, type):
        return [*vars(x).values(), *x.__bases__] if _is_users_class(x) else []
    return [*x, *x.values()] if type(x) is dict else gc.get_referents(x)


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_users(getattr(module, "__file__", None) or "<frozen>")


def _globals(fn: types.FunctionType) -> list[Any]:
    """The globals that `fn` names, and the attributes that it names of those which are the user's modules."""
    names, codes = {}, [fn.__code__]
    for code in codes:
        names.update(dict.fromkeys(code.co_names))
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    found, scopes = [], [fn.__globals__]
    for scope in scopes:
        for x in (scope[name] for name in names if name in scope):
            found.append(x)
            is_users_module = isinstance(x, types.ModuleType) and is_users(vars(x).get("__file__") or "<frozen>")
            if is_users_module and not any(vars(x) is other for other in scopes):
                scopes.append(vars(x))
    return found
