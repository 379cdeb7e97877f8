"""Python runs this first in the tests' own processes. They collect garbage as seldom as the command does."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
