"""Other ways to stream the same models.

A peer is a function from a workload to its configurations: `{name: push}`, each a new stream, NumPy in and out.
"""
