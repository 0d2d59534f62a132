"""Where runs stand, from their folders alone: without torch, and without disturbing a live job."""

from onward.status.run import Status, read_status

__all__ = ["Status", "read_status"]
