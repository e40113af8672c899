"""Kool's two-step task, with fixed transitions."""
