"""How much more memory this process can take before the kernel kills it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By controller, which is nameless in cgroup v2: where its groups are, the file with a group's limit, and the
# line of memory.stat with what it uses. That leaves out cached files, which the kernel drops when it must.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def available_memory(root: Path = Path("/")) -> int:
    """Bytes. SLURM and containers set their limits through cgroups, which /proc/meminfo ignores."""
    if not (root / "proc/meminfo").is_file():  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([1024 * _number(root / "proc/meminfo", "MemAvailable:"), *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """In this process's group and each above it, since SLURM limits the job and not the task."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.is_file() else ():
        _, controller, name = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limit, used = _CGROUPS[controller]
            group = Path(name.lstrip("/"))
            for folder in (root / mount / each for each in (group, *group.parents)):
                with suppress(OSError, ValueError):  # a container hides it, or its limit is "max"
                    yield int((folder / limit).read_text()) - _number(folder / "memory.stat", used)


def _number(file: Path, key: str) -> int:
    if not (found := re.search(rf"^{key} +(\d+)", file.read_text(), re.M)):
        raise ValueError(f"{file} has no {key}")
    return int(found[1])
