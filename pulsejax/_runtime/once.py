"""What takes long to make is made by the first thread that asks, under the model's own settings."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from pulsejax._runtime.progress import stage
from pulsejax._runtime.settings import Settings

Made = TypeVar("Made")


class Once:
    def __init__(self, lock: threading.RLock, settings: Settings, what: str) -> None:
        self._lock, self._settings, self._what = lock, settings, what
        self.made: dict[Hashable, Any] = {}

    def once(self, name: Hashable, make: Callable[[], Made]) -> Made:
        if name not in self.made:
            with stage(self._what), self._lock, self._settings.live():
                if name not in self.made:
                    self.made[name] = make()
        return self.made[name]
