"""Pre-training, as the command line and Python start it."""

import tempfile
from pathlib import Path
from typing import Any

from ambilm.distributed.launch import launched_ranks, should_spawn, spawn
from ambilm.errors import AmbilmError, Diverged, Interrupted, UserError
from ambilm.processes.signals import stop_requests
from ambilm.runs.config import RunConfig
from ambilm.runs.folder import Run
from ambilm.settings import dump_yaml
from ambilm.training.preflight import resolve_config


def train(config: RunConfig, out: str | Path, *, nproc: int = 1) -> dict[str, Any]:
    """Run `config` in the folder `out`, or resume what is there. Return the last line of its metrics.

    With `nproc`, start that many ranks on this machine. Under torchrun or srun, call it on every rank.
    """
    run = Run(Path(out).absolute())
    if should_spawn(nproc):
        resolve_config(config, run, nproc)
        _train_in_ranks(config, run, nproc)
        return run.metrics()[-1]
    with stop_requests() as stop_requested:  # already, so that a signal during the slow imports is not fatal
        resolved = resolve_config(config, run, launched_ranks())
        from ambilm.training.rank import run_rank

        return run_rank(resolved, run, stop_requested)


def _train_in_ranks(config: RunConfig, run: Run, nproc: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.yaml")
        file.write_text(dump_yaml(config.model_dump(mode="json")))
        code = spawn(["train", str(file), "--out", str(run.path)], nproc)
    if code:
        kind = {each.exit_code: each for each in (UserError, Diverged, Interrupted)}.get(code)
        cause = (run.first_error() or "see above").strip().splitlines()[-1]
        error = (kind or AmbilmError)(f"The ranks ended with exit code {code}: {cause}")
        error.told = kind is not None
        raise error
