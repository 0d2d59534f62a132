"""One step, in three parts: the passes, the reduction and the update. Start at objective.py."""
