"""What training changes, and how that maps to the sections of a checkpoint."""
