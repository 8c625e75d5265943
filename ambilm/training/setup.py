"""What a rank does before it trains, in pre-training and in fine-tuning alike."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ambilm.distributed.layout import ParallelConfig
from ambilm.distributed.lifeline import lifeline
from ambilm.distributed.world import World, join
from ambilm.io.progress import say
from ambilm.processes.signals import watchdog
from ambilm.runs.folder import Run


@contextmanager
def rank_setup(run: Run, parallel: ParallelConfig) -> Iterator[tuple[World, Callable[[], None]]]:
    """Meet the other ranks and lock the folder. Yields the world and a heartbeat.

    A job of several ranks ends with an error soon after one of them dies, and also unless the heartbeat is
    called every `parallel.timeout` seconds.
    """
    world = join(parallel.timeout)

    def report(message: str) -> None:
        say(f"error: rank {world.rank}: {message.splitlines()[-1]}")
        run.record_error(f"rank {world.rank}", message)

    with lifeline(world, report), ExitStack() as stack:
        world.on_rank0(lambda: stack.enter_context(run.locked()))
        with watchdog(parallel.timeout if world.size > 1 else None, report) as heartbeat:
            yield world, heartbeat
