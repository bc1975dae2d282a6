"""Seeded signals, so that the examples run without a recording."""

import numpy as np

SYLLABLE_SECONDS = 0.25
VOWEL_FORMANTS = np.array([(730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480), (570, 840, 2410)])


def voice(length: int, rate: int, seed: int = 0) -> np.ndarray:
    """Speech-like samples. Every two seconds hold half a second of silence, and then six syllables."""
    rng, seconds = np.random.default_rng(seed), np.arange(length) / rate
    syllables, within = np.divmod(seconds / SYLLABLE_SECONDS, 1)
    knots = np.arange(syllables.max(initial=0) + 2)
    glide = lambda targets: np.interp(syllables + within, knots, targets)
    pitch = glide(rng.uniform(100, 170, len(knots)))
    formants = np.stack([glide(targets) for targets in rng.choice(VOWEL_FORMANTS, len(knots)).T])
    phase, wave = 2 * np.pi * np.cumsum(pitch) / rate, np.zeros(length)
    for harmonic in range(1, 30):
        resonance = (1 / (1 + ((harmonic * pitch - formants) / 90) ** 2)).sum(0)
        wave += (harmonic * pitch < rate / 2) * (0.1 + resonance) / harmonic * np.sin(harmonic * phase)
    return (0.4 * wave * np.sin(np.pi * within) * (syllables % 8 >= 2)).astype(np.float32)


def noise(shape: int | tuple[int, ...], level: float, seed: int = 0) -> np.ndarray:
    """White noise whose standard deviation is `level`."""
    return level * np.random.default_rng(seed).standard_normal(shape, np.float32)
