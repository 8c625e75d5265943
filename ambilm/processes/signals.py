"""The signals that ask a run to save and stop, and the watchdog that ends one that has stalled."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


@contextmanager
def on_stop_signals(react: Callable[[int], object]) -> Iterator[None]:
    """Call `react` in place of ending the process. Only the main thread can take signals."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda received, _: react(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether a stop signal has come. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with on_stop_signals(note):
        yield lambda: bool(received)


@contextmanager
def watchdog(seconds: float | None, report: Callable[[str], object]) -> Iterator[Callable[[], None]]:
    """End the process unless the function that this yields is called at least every `seconds`.

    A collective that waits for a frozen rank cannot be interrupted, and DeepSpeed's groups have no timeout.
    """
    last, done, watched = time.monotonic(), threading.Event(), threading.get_ident()

    def heartbeat() -> None:
        nonlocal last
        last = time.monotonic()

    def watch(seconds: float) -> None:
        while not done.wait(min(seconds / 10, 5.0)):
            if time.monotonic() - last > seconds:
                stack = "".join(traceback.format_stack(sys._current_frames()[watched]))
                try:
                    report(
                        f"{stack}No progress for {seconds:g} s (parallel.timeout). A rank that does not "
                        "report this is dead or frozen."
                    )
                finally:
                    os._exit(1)

    if seconds is not None:
        threading.Thread(target=watch, args=(seconds,), daemon=True).start()
    try:
        yield heartbeat
    finally:
        done.set()
