"""Runs that live in object storage. See docs/reference/object-storage.md."""
