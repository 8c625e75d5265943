"""Timing training processes against one another on a machine whose speed drifts.

On shared cores the same step can take a fifth longer a minute later. So the processes of a heat take turns
of half a second, the others being stopped, and each step is charged only the turns that it had. All then
meet the same drift. A stopped process cannot hold back its GPU, so there each runs alone.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from ambilm.runs.folder import Run

TURN, LONE_TURN = 0.5, 10.0  # seconds
NOT_INHERITED = {"MLFLOW_TRACKING_URI", "RANK", "LOCAL_RANK", "WORLD_SIZE"}  # `join` sets the last three

Line = dict[str, Any]


@dataclass(eq=False)
class Entrant:
    """A command that takes `--out`, and writes a line of `metrics.jsonl` there at every step."""

    name: str
    command: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)
    copies: int = 1
    """Unrelated processes that share each turn. The first is the one measured."""
    lines: list[Line] = field(default_factory=list)
    beside: list[Line] = field(default_factory=list)
    """The reference's lines from the same heats."""

    def ratio(self) -> float:
        """This one's speed over the reference's."""
        return median(self.lines) / median(self.beside)


def median(lines: Sequence[Line], key: str = "tokens_per_s") -> float:
    return float(statistics.median(line[key] for line in lines))


@dataclass(frozen=True)
class Race:
    warmup: int
    steps: int
    alone: bool
    probe: Callable[[], float]
    """The FLOP/s of a bare matrix product. It is taken between turns."""

    def run(self, reference: Entrant, others: Sequence[Entrant]) -> None:
        """Measure each of `others` beside the reference, as many at once as memory allows."""
        for number in (signal.SIGTERM, signal.SIGHUP):  # so that no trainer is left behind
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda *_: sys.exit("Stopped."))
        waiting = list(others)
        if self.alone:
            for entrant in waiting:
                with closing(_Runner(reference, self.warmup)) as runner:
                    [beside] = self._heat([runner])
                with closing(_Runner(entrant, self.warmup)) as runner:
                    self._heat([runner])
                entrant.beside += beside
            return
        with closing(_Runner(reference, self.warmup)) as first:
            while waiting:
                with ExitStack() as stack:
                    heat = [first]
                    while waiting and (len(heat) == 1 or _has_room(heat)):
                        heat.append(stack.enter_context(closing(_Runner(waiting.pop(0), self.warmup))))
                    beside, *_ = self._heat(heat)
                    for runner in heat[1:]:
                        runner.entrant.beside += beside

    def time_alone(self, entrant: Entrant) -> str:
        """Measure one entrant by itself, and return all that it printed."""
        with closing(_Runner(entrant, self.warmup)) as runner:
            self._heat([runner])
            return runner.output()

    def _heat(self, runners: Sequence["_Runner"]) -> list[list[Line]]:
        """Take turns until the slowest has made its steps. Alone, the one turn lasts that long."""
        starts, products = {runner: len(runner.lines()) for runner in runners}, []
        while any(len(runner.lines()) < start + self.steps for runner, start in starts.items()):
            if self.alone:
                time.sleep(2)  # until the GPU has run out of work
            products.append(self.probe())
            for runner, start in starts.items():
                if self.alone:
                    runner.take_turn(LONE_TURN, start + self.steps + 1)
                else:
                    runner.take_turn(TURN)
        measured = []
        for runner, start in starts.items():
            # Alone, the step that was stopped is left out, since a GPU goes on with what it has been given.
            lines = runner.measured(start + self.alone, statistics.harmonic_mean(products))
            speeds = " ".join(f"{line['tokens_per_s']:.0f}" for line in lines)
            print(f"{runner.entrant.name}: {speeds} tokens/s", file=sys.stderr, flush=True)
            runner.entrant.lines += lines
            measured.append(lines)
        return measured


def _has_room(heat: Sequence["_Runner"]) -> bool:
    """For one more, which may be half as large again as any so far."""
    peaks = [runner.footprint() for runner in heat]
    return bool(sum(peaks) + 1.5 * max(peaks) < 0.9 * psutil.virtual_memory().total)


class _Runner:
    """An entrant that has been started and warmed up. It is stopped except in its turns."""

    def __init__(self, entrant: Entrant, warmup: int) -> None:
        self.entrant, self._folder = entrant, tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log, self._run = Path(self._folder.name, "log"), Run(Path(self._folder.name, "0"))
        self._turns: list[tuple[float, float]] = []
        env = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
        with self._log.open("w") as log:
            self._processes = [
                psutil.Popen(
                    [*map(str, entrant.command), f"--out={self._folder.name}/{copy}"],
                    env=env | dict(entrant.env),
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # or a shell that exits would wake it
                )
                for copy in range(entrant.copies)
            ]
        try:
            self.take_turn(0, warmup)
        except BaseException:
            self.close()
            raise

    def take_turn(self, seconds: float, steps: int = 0) -> None:
        """Run for `seconds`, and on until there are `steps` lines."""
        family = self._family()
        if self._turns and self._processes[0].status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            sys.exit(f"{self.entrant.name} ran out of turn, so its speed cannot be told.")
        began = time.time()
        _each(family, psutil.Process.resume)
        time.sleep(seconds)
        while True:
            if any(each.poll() is not None for each in self._processes):
                sys.exit(f"{self.entrant.name} ended early:\n{self.output()[-3000:]}")
            if len(self.lines()) >= steps:
                break
            time.sleep(0.1)
        _each(self._family() if steps else family, psutil.Process.suspend)
        self._turns.append((began, time.time()))

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def lines(self) -> list[Line]:
        return self._run.metrics()

    def measured(self, start: int, product: float) -> list[Line]:
        """The lines from `start` on. A process counted its stops as time, which this takes back."""
        lines = []
        for previous, line in pairwise(self.lines()[start - 1 :]):
            began, ended = previous["time"], line["time"]
            ran = sum(max(min(stop, ended) - max(go, began), 0) for go, stop in self._turns)
            shares = line.keys() & {"tokens_per_s", "flops_per_s", "mfu", "data_wait"}
            line = line | {key: line[key] * (ended - began) / ran for key in shares}
            lines.append(line | {"product": product, "workers": self._workers()})
        return lines

    def footprint(self) -> int:
        return int(self.entrant.copies * (self.lines()[-1]["peak_memory"] + self._workers()))

    def close(self) -> None:
        _each(self._family(), psutil.Process.kill)
        for process in self._processes:
            process.wait()
        self._folder.cleanup()

    def _workers(self) -> int:
        return sum(child.memory_info().rss for child in self._processes[0].children(recursive=True))

    def _family(self) -> list[psutil.Process]:
        alive = [process for process in self._processes if process.poll() is None]
        return [member for process in alive for member in (process, *process.children(recursive=True))]


def _each(processes: Sequence[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)
