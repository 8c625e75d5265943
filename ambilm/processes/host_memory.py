"""How much more memory this process can take before the kernel kills it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ambilm.processes.cgroups import cgroup_folders

# By cgroup version: the file with a group's limit, and the line of memory.stat with what it uses. That leaves
# out cached files, which the kernel drops when it must.
_FILES = {2: ("memory.max", "anon"), 1: ("memory.limit_in_bytes", "total_rss")}


def available_memory(root: Path = Path("/")) -> int:
    """Bytes. SLURM and containers set their limits through cgroups, which /proc/meminfo ignores."""
    if not (root / "proc/meminfo").is_file():  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([1024 * _number(root / "proc/meminfo", "MemAvailable:"), *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    for version, folder in cgroup_folders("memory", root):
        limit, used = _FILES[version]
        with suppress(OSError, ValueError):  # a container hides it, or its limit is "max"
            yield int((folder / limit).read_text()) - _number(folder / "memory.stat", used)


def _number(file: Path, key: str) -> int:
    if not (found := re.search(rf"^{key} +(\d+)", file.read_text(), re.M)):
        raise ValueError(f"{file} has no {key}")
    return int(found[1])
