"""The files of a run folder. Nothing here loads torch, which keeps `onward status` quick."""
