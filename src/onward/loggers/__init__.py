"""Copies of the log for other tools."""

from onward.loggers.base import Logger

__all__ = ["Logger"]
