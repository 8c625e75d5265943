"""How the ranks reach one another, and how fast. Every rank must call each check."""

import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ambilm.diagnostics.check import Check
from ambilm.io.progress import say
from ambilm.io.units import in_bytes

if TYPE_CHECKING:
    from ambilm.distributed.world import World

_BYTES = {"cpu": 2**24, "cuda": 2**28}  # large enough that latency does not count
_REPEATS = 5
# NCCL logs each connection, as in `Channel 00/0 : 7[7] -> 8[0] [send] via NET/IB/3/GDRDMA`.
_CONNECTION = re.compile(r"NCCL INFO Channel .* via (P2P|SHM|NET/[^/\n]+)(?:.*(/GDRDMA))?")
_OVER_TCP = (
    "The nodes talk over TCP sockets, which is usually many times slower than InfiniBand or RoCE. If the "
    "cluster has either, check that each rank sees libibverbs1, ibverbs-providers and /dev/infiniband, and "
    "that neither NCCL_IB_DISABLE nor NCCL_NET is set. EFA and Slingshot need their NCCL plugin."
)


@contextmanager
def nccl_log() -> Iterator[Path]:
    """Have NCCL log its connections to the file that this yields: the user's NCCL_DEBUG_FILE, if one is set.

    NCCL reads these variables once, so they have no effect if this process has used it already.
    """
    before = {name: os.environ.get(name) for name in ("NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_FILE")}
    with tempfile.TemporaryDirectory() as scratch:
        name = before["NCCL_DEBUG_FILE"] or f"{scratch}/nccl.log"
        parts = {"%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid()), "%%": "%"}
        log = Path(re.sub("%[hp%]", lambda match: parts[match[0]], name))
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=name)
        try:
            yield log
        finally:
            for variable, value in before.items():
                os.environ.pop(variable)
                if value is not None:
                    os.environ[variable] = value
            if before["NCCL_DEBUG"] and not before["NCCL_DEBUG_FILE"] and log.is_file():
                say(log.read_text(errors="replace"))  # the user asked to see it


def transports(log: str) -> set[str]:
    """Those in an NCCL log: `P2P` (NVLink or PCIe), `SHM` (host memory), and networks such as `NET/IB`."""
    return {kind + direct for kind, direct in _CONNECTION.findall(log)}


def check_transport(world: "World", log: Path) -> Check:
    """Call it after a collective, since NCCL connects on first use."""
    if world.size == 1:
        return Check("transport", True, "none, with one rank")
    if world.device.type == "cpu":
        return Check("transport", True, "gloo over TCP sockets, as always on CPUs")
    own = transports(log.read_text(errors="replace")) if log.is_file() else set()
    used = sorted(set().union(*world.gather(own)))
    hosts = len(set(world.gather(socket.gethostname())))
    if not used:
        unknown = "unknown: NCCL logged no connection. Run `ambilm doctor` in a process of its own"
        return Check("transport", True, unknown, warning=True)
    detail = f"NCCL over {', '.join(used)}"
    if "NET/Socket" in used and hosts > 1:
        return Check("transport", True, f"{detail}. {_OVER_TCP}", warning=True)
    return Check("transport", True, detail)


def check_bandwidth(world: "World") -> Check:
    """Bus bandwidth, as in nccl-tests: it compares with a link's speed whatever the number of ranks."""
    import torch
    import torch.distributed as dist

    if world.size == 1:
        return Check("bandwidth", True, "not measured, with one rank")
    size = _BYTES[world.device.type]
    values = torch.zeros(size // 4, dtype=torch.float32, device=world.device)

    def seconds_each(repeats: int) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(values)
        values[0].item()  # waits for the GPU
        return (time.perf_counter() - began) / repeats

    seconds_each(2)  # connects the ranks, and brings them into step
    seconds = max(world.gather(seconds_each(_REPEATS)))
    sent = size * 2 * (world.size - 1) / world.size  # by each rank of a ring
    detail = f"{sent / seconds / 1e9:.3g} GB/s bus bandwidth in an all-reduce of {in_bytes(size)}"
    return Check("bandwidth", True, detail)
