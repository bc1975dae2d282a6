"""A model in files that run without pulsejax."""
