"""What users hold: `pulsify`, the bound model, live streams and pools."""
