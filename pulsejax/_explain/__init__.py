"""Read a plan back to its author: where delay, state and work come from."""
