"""Checkpoints: safetensors and JSON, checksummed, committed by one rename. See docs/checkpoints.md.

`manifest` and `store` work without torch, so this file imports nothing.
"""
