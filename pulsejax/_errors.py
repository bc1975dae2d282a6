"""Refusals: what cannot be done, at which of the user's lines, and how to go on."""

import enum
import linecache
import os
from collections.abc import Iterable
from typing import NamedTuple


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


class Reason(enum.Enum):
    """Why pulsejax refused."""

    FUTURE = "needs the whole future"
    MEMORY = "needs unbounded memory"
    PULSE = "bad pulse"
    NO_RULE = "no rule yet"
    TRACE = "cannot be traced"
    EFFECT = "has an effect"
    GRADIENT = "no gradient"
    INPUT = "bad input"
    BUG = "a bug in pulsejax"


class PulsifyError(ValueError):
    """A function cannot be streamed exactly, or a stream was given input that it cannot take.

    `reason` tells the kinds apart, and `lines` holds the user's lines that the message names.
    """

    def __init__(
        self, problem: str, reason: Reason = Reason.INPUT, lines: Iterable[Line | None] = (), advice: str = ""
    ) -> None:
        self.problem, self.reason, self.advice = problem, reason, advice
        self.lines = tuple(dict.fromkeys(line for line in lines if line))
        heading = problem if reason is Reason.INPUT else f"{reason.value}: {problem}"
        places = [f"  {line} in {line.function}:  {line.text}" for line in self.lines]
        super().__init__("\n".join([heading, *places, advice]).rstrip())

    def __reduce__(self) -> tuple:
        return PulsifyError, (self.problem, self.reason, self.lines, self.advice)
