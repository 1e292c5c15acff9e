"""Python imports this in every process that a test starts.

The garbage collector would spend two fifths of such a process's time on torch's objects, at the import and at the exit.
"""

import atexit
import gc

gc.set_threshold(100_000, 50, 100)
atexit.register(gc.freeze)
