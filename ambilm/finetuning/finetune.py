"""Fine-tuning, as the command line and Python start it."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from ambilm.distributed.launch import is_main_rank, launch, launched_ranks, order_cuda_streams
from ambilm.distributed.layout import check_layout
from ambilm.errors import AmbilmError, UserError
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.folder import Folder
from ambilm.finetuning.preflight import resolve_finetune
from ambilm.processes.collector import collector_paused
from ambilm.processes.signals import stop_requests
from ambilm.runs.stored_model import StoredModel, open_model


def finetune(
    model: str | Path, config: FinetuneConfig, out: str | Path | None = None, *, nproc: int = 1
) -> dict[str, Any]:
    """Run the grid in the folder `out`, or go on with what is there. Return what its result.json holds.

    `out` defaults to `finetune/NAME` in the model's run. With `nproc`, start that many ranks on this machine.
    Under torchrun or srun, call it on every rank.
    """
    return launch(partial(_finetune, model, config, out), nproc)


def _finetune(model: str | Path, config: FinetuneConfig, out: str | Path | None) -> dict[str, Any]:
    with stop_requests() as stop_requested:  # first, so that a signal during the slow imports is not fatal
        try:
            start = open_model(model)
            check_layout(config.parallel, start.spec.config, launched_ranks())
            order_cuda_streams(config.parallel.tensor)
            resolved = resolve_finetune(start, config, _folder(start, config, out), chosen=out is not None)
        except AmbilmError as error:
            error.told |= not is_main_rank()  # every rank comes to the same refusal
            raise

        with collector_paused():
            from ambilm.finetuning.grid import run_grid

        return run_grid(resolved, stop_requested)


def _folder(start: StoredModel, config: FinetuneConfig, out: str | Path | None) -> Folder:
    if out is None:
        if start.run is None:
            raise UserError(f"{start.name} lies in no run that could keep the results. Give --out a folder.")
        out = start.run.path / "finetune" / config.result_name()
    path = Path(out).expanduser().absolute()
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"{nearest} is not a folder that can be written to. Choose another --out.")
    return Folder(path, TASKS[config.task])
