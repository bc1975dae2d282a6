"""Offline models as a user writes them.

Each module has `PULSE`, `LAYERS`, `weights(layers)`, `offline(weights, x)` and `example(frames)`.
Arrays are [time, channels].
"""
