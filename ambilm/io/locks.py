"""One process at a time in a folder. The kernel frees a lock however its holder ends."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically

_SECONDS_TO_WAIT = 3.0  # the processes of a killed job take a moment to go


class Holder(NamedTuple):
    host: str
    pid: int

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


@contextmanager
def locked(path: Path, refusal: str, wait: float = _SECONDS_TO_WAIT) -> Iterator[None]:
    """Hold the lock file `path`, or raise a `UserError` of `refusal`, with `{holder}` in it filled in."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            _acquire(path, wait, stack)
        except TimeoutError:
            raise UserError(refusal.replace("{holder}", str(holder(path) or "another process"))) from None
        except NotImplementedError:
            raise UserError(
                f"{path.parent} is on a filesystem without locks, where two jobs could spoil each other's "
                "work. Choose a folder on another one, or have it mounted with locks (for Lustre, `flock`)."
            ) from None
        write_atomically(_note(path), f"{socket.gethostname()} {os.getpid()}")
        stack.callback(_note(path).unlink, missing_ok=True)
        yield


def holder(path: Path) -> Holder | None:
    """The process that holds the lock file `path`, if one does."""
    # A killed holder leaves its note behind, so the lock itself has the last word.
    with suppress(OSError, NotImplementedError), ExitStack() as stack:
        host, pid = _note(path).read_text().split()
        try:
            _acquire(path, 0, stack)
        except TimeoutError:
            return Holder(host, int(pid))
    return None


def _acquire(path: Path, wait: float, stack: ExitStack) -> None:
    """Raises `NotImplementedError` on a filesystem without locks, as Lustre is when mounted `noflock`."""
    from filelock import FileLock  # slow to import, and `status` seldom needs it

    try:
        # A soft lock would outlive a killed job, and keep its requeued successor out for good.
        stack.enter_context(FileLock(path, timeout=wait, fallback_to_soft=False))
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise NotImplementedError from error
        raise


def _note(path: Path) -> Path:
    return path.with_name(f"{path.name}.holder")
