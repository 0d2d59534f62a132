"""Runs that live in object storage. See docs/object-storage.md."""
