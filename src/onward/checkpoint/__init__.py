"""Checkpoints: safetensors and JSON, checksummed, committed by one rename.

See docs/reference/checkpoints.md. `manifest` and `store` work without torch, so this file imports
nothing.
"""
