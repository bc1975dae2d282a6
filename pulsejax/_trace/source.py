"""Which of the user's lines an equation, or an exception, came from."""

import functools
import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from pulsejax import _compat
from pulsejax._errors import Line

_LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "equinox", "flax", "haiku", "einops", "chex", "jaxtyping", "pulsejax")


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    roots = [path for name in _LIBRARIES for path in getattr(sys.modules.get(name), "__path__", ())]
    if "-packages" not in file:
        roots.append(sysconfig.get_path("stdlib"))
    return not file.startswith(("<frozen", "<string>", *(root + os.sep for root in roots)))


Call = tuple[CodeType, tuple[int | None, ...]]  # a function, and the lines and columns of an expression in it


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    """Offsets do not identify a call: they shift when Python specializes a function that has run a few times."""
    return next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), (None,))


class Source:
    """An equation's call stack. Reading it is put off until someone asks."""

    def __init__(self, stack: Any, caller: "Source | None") -> None:
        self._stack, self._caller = stack, caller

    @functools.cached_property
    def site(self) -> tuple[Call, ...]:
        """The user's calls that led here, innermost first."""
        frames = _compat.own_frames(self._stack)
        own = tuple((code, _position(code, offset)) for code, offset in frames if is_users(code.co_filename))
        return own + (self._caller.site if self._caller else ())

    @functools.cached_property
    def line(self) -> Line | None:
        for code, (number, *_) in self.site:
            return Line(code.co_filename, number or code.co_firstlineno, code.co_name)
        return None


def _first_of_users(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    lines = (Line(frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames)
    return next((line for line in lines if is_users(line.file)), None)


def raising_line(error: BaseException) -> Line | None:
    return _first_of_users(reversed(list(traceback.walk_tb(error.__traceback__))))


def calling_line() -> Line | None:
    return _first_of_users(traceback.walk_stack(sys._getframe()))
