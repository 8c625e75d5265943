"""Progress on standard error: a bar on a terminal, plain lines in a log file."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_LINES = 10.0


def say(message: str) -> None:
    """Tell the user something, keeping standard output free for results."""
    print(message, file=sys.stderr, flush=True)


class Progress:
    """Counts up to `total` (None when unknown). The ETA leaves out the `done` that came before."""

    def __init__(self, title: str, total: int | None, *, done: int = 0, quiet: bool = False) -> None:
        self._title, self._total, self._quiet = title, total, quiet
        self._first = self._done = done
        self._began = self._printed = time.monotonic()
        self._bar = _make_bar(title, total, done) if sys.stderr.isatty() and not quiet else None
        self._note = ""

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, count: int = 1, note: str | None = None) -> None:
        """Count more work as done. In a log file, a `note` always gets its line."""
        self._done += count
        self._note = note or self._note
        now = time.monotonic()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done, status=self._status(now))
        elif not self._quiet and (note or now - self._printed >= _SECONDS_BETWEEN_LINES):
            self._printed = now
            say(f"{self._title} {self._status(now)}")

    def _status(self, now: float) -> str:
        if self._total is None:
            return f"{self._done:,}  {self._note}".rstrip()
        pace = (now - self._began) / max(self._done - self._first, 1)
        eta = timedelta(seconds=round(pace * max(self._total - self._done, 0)))
        return "  ".join(filter(None, (f"{self._done:,}/{self._total:,}", self._note, f"ETA {eta}")))


def _make_bar(title: str, total: int | None, done: int) -> "rich.progress.Progress":
    from rich import console, progress  # slow to import, and most commands draw no bar

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    )
    bar.add_task(title, total=total, completed=done, status="")
    return bar
