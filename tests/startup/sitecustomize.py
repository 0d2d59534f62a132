"""Each Python process that a test starts runs this first.

A third of such a process's time would go to garbage collections that walk torch's objects, during
the imports and at the exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
