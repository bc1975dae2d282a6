"""From a plan to the pure functions `init`, `step` and `end`, tuned for one platform."""
