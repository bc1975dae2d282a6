"""A compiler from a flat graph to one machine-code function. docs/native.md gives the passes in order."""
