"""Weighted mixtures of datasets, as a function of position."""
