"""The graphs that a function may be planned from: the one that an earlier process found, and then a full search."""

import functools
from collections.abc import Iterator

import jax

from pulsejax import _cache
from pulsejax._runtime.settings import Settings
from pulsejax._runtime.signature import Signature
from pulsejax._trace import recipes
from pulsejax._trace.sample import Regime, Sampler
from pulsejax._trace.surroundings import Surroundings
from pulsejax._trace.traces import Tracer


class Regimes:
    """`unchecked` is the regime in use, while it rests on a recipe from the cache and on its few traces."""

    def __init__(
        self, trace: Tracer, signature: Signature, settings: Settings, multiple: int, longest: int | None, example: int
    ) -> None:
        self._sampler = functools.partial(
            Sampler, trace, signature.pulse, multiple, longest, example, signature.ports[0].unit
        )
        self._statics = signature.statics
        self._options = (
            jax.__version__,
            settings,
            signature.types(1),
            signature.pulse,
            signature.blank,
            multiple,
            longest,
            example,
        )
        self._key = self._current_key()
        self.unchecked: Regime | None = None

    def _current_key(self) -> str | None:
        digest = Surroundings(self._statics).digest() if _cache.is_on() else None
        return digest and repr((digest, self._options))

    def __iter__(self) -> Iterator[Regime]:
        sampler, recipe = self._sampler(), recipes.recall(self._key) if self._key else None
        self.unchecked = sampler.following(recipe) if recipe else None
        if self.unchecked:
            yield self.unchecked
            self.unchecked = None
        yield from sampler.regimes()

    def remember(self, regime: Regime) -> None:
        if self._key and not self.unchecked:
            recipes.remember(self._key, regime.recipe)

    def forget(self) -> None:
        if self._key and self.unchecked:
            _cache.remove(self._key)

    def is_stale(self, regime: Regime) -> bool:
        """Whether a full search finds something else. If the function has visibly changed since, that shows nothing."""
        if self._current_key() != self._key:
            return False
        sampler, recipe = self._sampler(), regime.recipe
        if not any(found.recipe == recipe for found in sampler.regimes()):
            return True
        sampler.record_ends(regime)
        return False
