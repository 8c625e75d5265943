"""The program of a study's evaluation job: `python -m ambilm.studies.evaluate SETTINGS.yaml RUN [NPROC]`."""

import json
import sys
from pathlib import Path

import ambilm
from ambilm.distributed.launch import is_main_rank
from ambilm.errors import AmbilmError, Interrupted, UserError
from ambilm.io.progress import say
from ambilm.runs.folder import Run
from ambilm.settings import read_yaml, require_format
from ambilm.studies.evaluations import FORMAT, Evaluation


def _evaluate(file: Path, run: Run, nproc: int = 1) -> None:
    values = read_yaml(file)
    require_format(values.pop("format", None), FORMAT, file)
    evaluation = Evaluation.parse(file.stem, values)
    result = getattr(ambilm, evaluation.method)(run.path, evaluation.config, nproc=nproc)
    if is_main_rank():
        print(json.dumps(result))
        if not any(each["name"] == evaluation.label for each in run.evaluations()):
            raise UserError(f"The result could not be stored in {run.path}.")


if __name__ == "__main__":
    try:
        _evaluate(Path(sys.argv[1]), Run(Path(sys.argv[2])), *map(int, sys.argv[3:]))
    except AmbilmError as error:
        if not error.told:
            say(str(error) if isinstance(error, Interrupted) else f"error: {error}")
        sys.exit(error.exit_code)
