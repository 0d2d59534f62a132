"""The parts that the loop in trainer.py works with, and how they start and end together."""
