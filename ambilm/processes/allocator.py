"""Choosing whether glibc reuses the memory of large tensors."""

import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_FAST = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
_FRUGAL = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20, _M_TRIM_THRESHOLD: 2**20}
_GROWTH = 1.2


def tune_allocator(frugal: bool) -> None:
    """Have malloc keep freed memory for reuse, or if `frugal` give it back at once.

    By default glibc maps every large CPU tensor afresh, and a step spends much of its time in page faults.
    Keeping memory avoids those, but fragments the heap, which would undo most of what activation
    recomputation saves. A user's own MALLOC_* settings win.
    """
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        for option, value in (_FRUGAL if frugal else _FAST).items():
            ctypes.CDLL(None).mallopt(option, value)


class HeapTrimmer:
    """Call this once a step. It runs `malloc_trim` whenever the process has grown by a fifth.

    No two micro-batches are the same size, so a freed tensor's memory is often slightly too small for the
    next one. Left alone, that fragmentation makes the heap grow without limit.
    """

    def __init__(self) -> None:
        self._active, self._limit = platform.libc_ver()[0] == "glibc", 0.0

    def __call__(self) -> None:
        if not self._active:
            return
        pages = resident_pages()
        if not self._limit:
            self._limit = _GROWTH * pages
        elif pages > self._limit:
            ctypes.CDLL(None).malloc_trim(0)
            self._limit = 0.0  # the next step shows what a step really needs


def resident_pages() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1])
