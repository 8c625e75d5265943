"""The program of a study's evaluation job: `python -m ambilm.studies.evaluate SETTINGS.yaml RUN [NPROC]`.

Job scripts that are already stored call it by this name and with these arguments.
"""

import json
import os
import sys
from pathlib import Path

from ambilm.distributed.launch import is_main_rank
from ambilm.errors import UserError, exit_on_error
from ambilm.records.result import ITEMS_KEY, Result
from ambilm.registry import TRUST
from ambilm.runs.checkpoints import checkpoint_path
from ambilm.runs.folder import Run
from ambilm.runs.tracking import note_slurm_job
from ambilm.settings import read_yaml
from ambilm.studies.evaluations import STEP, stored_entry
from ambilm.studies.report.mlflow_curves import redraw_after_job


def _evaluate(file: Path, run: Run, nproc: int = 1) -> None:
    entry = stored_entry(file, stored := read_yaml(file))
    if STEP in stored and not checkpoint_path(run, stored[STEP]).is_dir():
        raise UserError(f"{run.path} has not kept its checkpoint of step {stored[STEP]}.")
    os.environ[TRUST] = ",".join([os.environ.get(TRUST, ""), *stored.get(TRUST, ())])
    note_slurm_job(run, entry.label)
    result = entry.run(checkpoint_path(run, stored[STEP]) if STEP in stored else run.path, nproc)
    if is_main_rank():
        print(json.dumps({key: value for key, value in result.items() if key != ITEMS_KEY}))
        kept = run.evaluation(entry.label, result["step"])
        if kept is None or kept.provenance != Result.from_dict(result).provenance:
            raise UserError(f"The result could not be stored in {run.path}.")
        redraw_after_job(run)


if __name__ == "__main__":
    with exit_on_error():
        _evaluate(Path(sys.argv[1]), Run(Path(sys.argv[2])), *map(int, sys.argv[3:]))
