"""The lengths at which a graph is the function."""

import dataclasses
from typing import NamedTuple

from pulsejax._errors import Line
from pulsejax._index.coords import T
from pulsejax._index.expr import INF, Size, both, either, eq, ge


class Limit(NamedTuple):
    """Why a domain ends: a sentence, the user's line if one is to blame, and how to lift the limit."""

    cause: str
    line: Line | None
    advice: str
    is_costly: bool = False  # whether longer traces were avoided for the time or memory that they take
    is_branch: bool = False  # whether the function runs on longer inputs, as another program


@dataclasses.dataclass(frozen=True)
class Domain:
    """Lengths from `shortest` to `longest` that leave one of the `remainders`."""

    modulus: int = 1
    remainders: tuple[int, ...] = (0,)
    shortest: int = 1
    longest: float = INF
    limit: Limit | None = None  # None if `longest` is infinite, or is the user's own max_length

    def fits(self, length: Size) -> Size:
        return either(*(eq(length % self.modulus, r) for r in self.remainders))

    def holds(self, length: int) -> bool:
        return self.shortest <= length <= self.longest and length % self.modulus in self.remainders

    def nearest(self, length: int, direction: int) -> int:
        return length + direction * min((direction * (r - length)) % self.modulus for r in self.remainders)

    @property
    def condition(self) -> Size:
        """What may be assumed of T. The upper bound is left out: nothing may wait for it."""
        return both(ge(T, self.shortest), self.fits(T))
