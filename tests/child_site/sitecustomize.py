"""Runs in each kernel and child process of the tests.

torch and transformers leave the garbage collector a million objects to walk. That costs a process a second
to start and two to end.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
