"""Offline models as a user writes them. Arrays are [time, channels].

`wavenet`, `gru` and `conformer` each have `PULSE`, `LAYERS`, `weights(layers)`, `offline(weights, x)` and
`example(frames)`.
"""
