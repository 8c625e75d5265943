"""Keeping the garbage collector from walking the million objects that torch, Megatron and DeepSpeed import.

One such walk takes most of a second and finds nothing, and a start would make several.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collect no garbage within, as during a large import."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # make the new objects old without the two walks that promote them
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def objects_frozen() -> Iterator[None]:
    """Hide the objects that exist now from the collector, which DeepSpeed calls as an engine starts.

    If the program has frozen objects of its own, these stay frozen too, since Python unfreezes all or none.
    """
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
