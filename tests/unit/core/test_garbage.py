import gc
import weakref

import pytest

from workers.reconciler import garbage


class Loop:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def test_young_cycles_go_after_each_turn_and_old_ones_once_the_heap_has_doubled(monkeypatch):
    monkeypatch.setattr(garbage, "CHECK_HEAP_EVERY_S", 0)
    collector, survivor = garbage.Collector(), Loop()
    young, old = weakref.ref(Loop()), weakref.ref(survivor)
    collector.after_turn()
    assert young() is None
    del survivor
    collector.after_turn()
    assert old() is not None
    ballast = [float(n) for n in range(2 * garbage.sys.getallocatedblocks())]
    collector.after_turn()
    assert old() is None
    del ballast
