"""Token files: making them, and reading them as windows, documents or packed rows."""
