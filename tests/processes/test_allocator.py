import platform

import numpy as np
import pytest

from ambilm.processes.allocator import HeapTrimmer, resident_pages, tune_allocator
from tests.distributed.ranks import run_ranks


def growth_from_holes(trimming):
    """Each step leaves a hole that the next step's larger array does not fit."""
    tune_allocator(frugal=False)
    trim, before, pins, most = HeapTrimmer(), resident_pages(), [], 0
    for step in range(24):
        large = np.ones(2**25 + step * 2**20, np.uint8)
        pins.append(np.empty(2**25 + 2**26, np.uint8))  # fits no hole, and is never touched
        del large
        if trimming:
            trim()
        most = max(most, resident_pages() - before)
    return most


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_holes_in_the_heap_do_not_pile_up():
    [trimmed], [left] = run_ranks(1, growth_from_holes, True), run_ranks(1, growth_from_holes, False)
    assert trimmed < left / 2
