"""From a graph to a plan: what each value is, when its frames are ready, and what must be kept."""
