"""Helpers for torch's own objects. They know nothing of runs."""
