"""The program of a study's evaluation job: `python -m ambilm.studies.evaluate SETTINGS.yaml RUN [NPROC]`."""

import importlib
import json
import sys
from pathlib import Path

from ambilm.errors import AmbilmError, Interrupted, UserError
from ambilm.evaluation.finetune.config import FinetuneConfig
from ambilm.evaluation.finetune.start import finetune
from ambilm.progress import say
from ambilm.settings import read_yaml, require_format
from ambilm.studies.evaluations import FORMAT, Evaluation
from ambilm.training.launch import launcher_variables
from ambilm.training.run import Run


def _evaluate(file: Path, run: Run, nproc: int = 1) -> None:
    values = read_yaml(file)
    require_format(values.pop("format", None), FORMAT, file)
    evaluation = Evaluation.parse(file.stem, values)
    if isinstance(evaluation.config, FinetuneConfig):
        result = finetune(run.path, evaluation.config, nproc=nproc)
    else:
        module = importlib.import_module(f"ambilm.evaluation.{evaluation.method}")
        result = getattr(module, evaluation.method)(run.path, evaluation.config)
    if launcher_variables()["RANK"] == "0":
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
