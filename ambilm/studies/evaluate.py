"""The program of a study's evaluation job: `python -m ambilm.studies.evaluate SETTINGS.yaml RUN [NPROC]`.

Job scripts that are already stored call it by this name and with these arguments.
"""

import json
import sys
from pathlib import Path

from ambilm.distributed.launch import is_main_rank
from ambilm.errors import UserError, exit_on_error
from ambilm.runs.folder import Run
from ambilm.settings import read_yaml
from ambilm.studies.evaluations import stored_entry


def _evaluate(file: Path, run: Run, nproc: int = 1) -> None:
    entry = stored_entry(file, read_yaml(file))
    result = entry.run(run.path, nproc)
    if is_main_rank():
        print(json.dumps(result))
        if not any(each["name"] == entry.label for each in run.evaluations()):
            raise UserError(f"The result could not be stored in {run.path}.")


if __name__ == "__main__":
    with exit_on_error():
        _evaluate(Path(sys.argv[1]), Run(Path(sys.argv[2])), *map(int, sys.argv[3:]))
