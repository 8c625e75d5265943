"""The garbage collector is spared its walks, and is left as it was found."""

import subprocess
import sys

# The tests' own process has frozen objects, so this runs in a new one.
PROGRAM = """
import gc, weakref
from ambilm.processes.collector import collector_paused, objects_frozen

class Cycle:
    def __init__(self):
        self.itself = self

walks = []
gc.callbacks.append(lambda phase, info: walks.append(phase))
with collector_paused():
    walks.clear()
    kept = [Cycle() for _ in range(100_000)]
    garbage = weakref.ref(Cycle())
assert not walks and gc.isenabled()

with objects_frozen():
    assert len(gc.get_objects()) < 100
    gc.collect()
    assert garbage() is not None
gc.collect()
assert garbage() is None and gc.get_freeze_count() == 0

gc.disable()
gc.freeze()
with collector_paused():
    pass
assert not gc.isenabled() and gc.get_freeze_count() > 100_000
"""


def test_nothing_is_walked_within_and_garbage_is_still_collected_afterwards():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
