"""The steps of data that can only be iterated."""
