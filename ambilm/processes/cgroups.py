"""Finding the control groups through which SLURM and containers limit this process."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[int, Path]]:
    """Yield the cgroup version and the folder of this process's group, and of each group above it.

    Those above count because SLURM limits the job and not the task. A container may hide any of the folders.
    """
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.is_file() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # Version 2 has one tree for all controllers.
            version, mount = 2, root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            version, mount = 1, root / "sys/fs/cgroup" / controller
        else:
            continue
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents):
            yield version, mount / each
