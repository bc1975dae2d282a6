"""Results go to standard output as Markdown, and progress to standard error."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate


def show(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    print(title, tabulate(rows, "keys", "github", disable_numparse=True), "", sep="\n\n", end="", flush=True)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f}" if seconds >= 1e-4 else f"{seconds * 1e6:.1f}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"
