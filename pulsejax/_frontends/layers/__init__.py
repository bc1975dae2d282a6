"""Layers that both tables share, in forms that stream. Arrays are [batch, channels, *positions] unless stated."""
