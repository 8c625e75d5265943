"""Progress on standard error: a bar on a terminal, plain lines in a log file."""

import sys
import time
from datetime import timedelta
from typing import Self

from ambilm.errors import without_secrets

_SECONDS_BETWEEN_LINES = 10.0


def say(message: str) -> None:
    """Tell the user something, keeping standard output free for results. No URL shows its secrets."""
    print(without_secrets(message), file=sys.stderr, flush=True)


class Progress:
    """Counts up to `total` (None when unknown). The ETA leaves out the `done` that came before."""

    def __init__(self, title: str, total: int | None, *, done: int = 0, quiet: bool = False) -> None:
        self._title, self._total, self._quiet = title, total, quiet
        self._first = self.done = done
        self._began = self._printed = time.monotonic()
        self._note = ""
        self._bar = None
        if sys.stderr.isatty() and not quiet:
            from rich import console, progress  # slow to import, and most commands draw no bar

            name = progress.TextColumn("{task.description}", markup=False)
            status = progress.TextColumn("{task.fields[status]}", markup=False)
            bar, stderr = progress.BarColumn(bar_width=20), console.Console(stderr=True)
            self._bar = progress.Progress(name, bar, status, console=stderr, redirect_stdout=False)
            self._bar.add_task(title, total=total, completed=done, status="")

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, count: int = 1, note: str | None = None) -> None:
        """Count more work as done. In a log file, a `note` always gets its line."""
        self.done += count
        self._note = note or self._note
        now = time.monotonic()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self.done, status=self._status(now))
        elif not self._quiet and (note or now - self._printed >= _SECONDS_BETWEEN_LINES):
            self._printed = now
            say(f"{self._title} {self._status(now)}")

    def _status(self, now: float) -> str:
        if self._total is None:
            return f"{self.done:,}  {self._note}".rstrip()
        pace = (now - self._began) / max(self.done - self._first, 1)
        eta = timedelta(seconds=round(pace * max(self._total - self.done, 0)))
        return "  ".join(filter(None, (f"{self.done:,}/{self._total:,}", self._note, f"ETA {eta}")))
