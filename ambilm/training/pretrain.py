"""Pre-training, as the command line and Python start it."""

from functools import partial
from pathlib import Path
from typing import Any

from ambilm.distributed.launch import count_ranks, launch, launched_ranks, order_cuda_streams
from ambilm.errors import Interrupted, Outage
from ambilm.processes.collector import collector_paused, objects_frozen
from ambilm.processes.signals import stop_requests
from ambilm.records.location import Location
from ambilm.runs.config import RunConfig
from ambilm.runs.folder import Run
from ambilm.training.preflight import resolve_config


def train(config: RunConfig, out: str | Path, *, nproc: int = 1) -> dict[str, Any]:
    """Run `config` in the folder `out`, or resume what is there. Return the last line of its metrics.

    With `nproc`, start that many ranks on this machine. Under torchrun or srun, call it on every rank.
    """
    run = Run.at(out)
    try:
        if nproc > 1:  # refuse a mistake before starting any process
            resolve_config(config, run, count_ranks(nproc))
        return launch(partial(_train, config, run), nproc)
    except Outage as error:
        known = [source.path for source in run.record().data.sources] if run.exists() else []
        if known != [str(Location(source.path).absolute()) for source in config.data.sources]:
            raise  # the address has never worked, and may be wrong
        raise Interrupted(f"{error}\nRun it again once the server answers.") from None


def _train(config: RunConfig, run: Run) -> dict[str, Any]:
    with stop_requests() as stop_requested:  # already, so that a signal during the slow imports is not fatal
        resolved = resolve_config(config, run, launched_ranks())
        order_cuda_streams(config.parallel.tensor)

        with collector_paused():
            from ambilm.training.rank import run_rank

        with objects_frozen():
            return run_rank(resolved, run, stop_requested)
