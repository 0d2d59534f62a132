"""Measurements and references, read from files. See docs/reference/measurements.md."""

from onward.physics.datafiles.data import FieldData
from onward.physics.datafiles.loading import load_fields

__all__ = ["FieldData", "load_fields"]
