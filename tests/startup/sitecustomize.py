"""For the tests' machines. Collecting garbage slows the imports of torch, and the exit."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
