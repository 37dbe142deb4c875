"""Runs Python's cycle collector between the leader's turns, when a batch is no longer alive."""

import gc
import sys
import time

AUTOMATIC_AFTER_OBJECTS = 200_000
"""More than a batch makes. Python's default would walk each batch, and often the whole state."""
CHECK_HEAP_EVERY_S = 60


def collect_rarely() -> None:
    gc.set_threshold(AUTOMATIC_AFTER_OBJECTS)


def collect_after_term() -> None:
    """The traceback of the error that ends a term can hold its whole state in a cycle."""
    gc.collect()


class Collector:
    """For one term."""

    def __init__(self) -> None:
        # Files the state that was just loaded as old, without walking it.
        gc.freeze()
        gc.unfreeze()
        self._blocks = sys.getallocatedblocks()
        self._check_at = time.monotonic() + CHECK_HEAP_EVERY_S

    def after_turn(self) -> None:
        """Walks what the turn left behind, and everything only once the heap has doubled."""
        gc.collect(1)
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + CHECK_HEAP_EVERY_S
            if sys.getallocatedblocks() > 2 * self._blocks:
                gc.collect()
                self._blocks = sys.getallocatedblocks()
