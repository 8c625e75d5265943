"""Ending the other ranks of a job when one dies.

Gloo notices a dead peer, but NCCL's kernels wait for it until a timeout. So every rank holds an idle TCP
connection to rank 0, which the kernel closes however the process ends. All that is ever sent on it is:

1. the sender's random ID, so that a stranger's connection never counts;
2. a goodbye, when the sender leaves in order, or from rank 0 the ID of a rank that has died.

A stream that ends on a rank's ID therefore means that this rank is dead. Silence, a reset or any other error
means nothing, so neither a slow rank nor a firewall that drops idle connections can end a healthy run.
"""

import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ambilm.distributed.world import World
from ambilm.errors import AmbilmError
from ambilm.io.progress import say

_ID_BYTES = 16
_GOODBYE = b"goodbye"
_SECONDS_TO_CONNECT = 5.0
# A rank's time to fail by itself, with its own error and exit code. It is longer than `--nproc` waits, so
# that there the parent still reports the first failure.
_SECONDS_OF_GRACE = 10.0


@contextmanager
def lifeline(world: World, report: Callable[[str], object]) -> Iterator[None]:
    """Call `report` and exit with 1 if another rank dies, or fails alone, while this one stays in the block.

    Every rank must enter it. It works while the main thread waits in any call that releases the GIL.
    """
    ids = world.gather(secrets.token_bytes(_ID_BYTES))
    links, left, first_death = _connect(world), threading.Event(), threading.Lock()

    def watch(link: socket.socket) -> None:
        last = _last_bytes(link)
        if last not in ids or last == ids[world.rank] or not first_death.acquire(blocking=False):
            return
        if world.is_main and not left.is_set():
            _send(links, last, then=socket.SHUT_WR)
        if not left.wait(_SECONDS_OF_GRACE):
            try:  # "Connection closed" is how `Run.first_error` knows an echo from a cause
                report(f"Connection closed by rank {ids.index(last)}, which has died or failed.")
            finally:
                os._exit(1)

    _send(links, ids[world.rank])
    for link in links:
        threading.Thread(target=watch, args=(link,), daemon=True).start()
    orderly = False
    try:
        yield
        orderly = True
    except AmbilmError as error:
        orderly = error.on_every_rank
        raise
    finally:
        left.set()
        _send(links, _GOODBYE if orderly else b"", then=socket.SHUT_RDWR)
        for link in links:
            link.close()


def _connect(world: World) -> list[socket.socket]:
    """On rank 0 a connection to each other rank, and on those the one to rank 0. Any may be missing."""
    if world.size == 1:
        return []
    host, links, listener = os.environ.get("MASTER_ADDR", "localhost"), [], None
    with ExitStack() as stack:
        if world.is_main:
            # A host's own name may resolve to its loopback address, which no other node could reach.
            address = "127.0.0.1" if host in ("127.0.0.1", "localhost") else ""
            with suppress(OSError):
                listener = stack.enter_context(socket.create_server((address, 0), backlog=2 * world.size))
        port = world.gather(listener.getsockname()[1] if listener else None)[0]
        if port and not world.is_main:
            with suppress(OSError):
                links.append(socket.create_connection((host, port), _SECONDS_TO_CONNECT))
        missing = world.gather(world.is_main or bool(links)).count(False)
        if listener:
            listener.setblocking(False)
            with suppress(OSError):  # by now every connection is waiting, so this ends after the last
                while True:
                    links.append(listener.accept()[0])
    if missing and world.is_main:
        say(
            f"warning: {missing} rank(s) could not connect to {host}, so if a rank dies, its peers may wait "
            "until parallel.timeout. Training is not affected."
        )
    for link in links:
        link.setblocking(True)
    return links


def _last_bytes(link: socket.socket) -> bytes:
    """Wait for the end of the stream, and return what it ended on. After an error that is nothing."""
    last = b""
    try:
        while received := link.recv(1024):
            last = (last + received)[-_ID_BYTES:]
    except OSError:
        return b""
    return last


def _send(links: Sequence[socket.socket], message: bytes, then: int | None = None) -> None:
    """`then` is how to shut each link down afterwards."""
    for link in links:
        with suppress(OSError):
            link.sendall(message)
            if then is not None:
                link.shutdown(then)
