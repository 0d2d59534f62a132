"""The parts of a step whose bits are the same on any number of ranks."""
