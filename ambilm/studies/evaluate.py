"""The program of a study's evaluation job: `python -m ambilm.studies.evaluate SETTINGS.yaml RUN`."""

import importlib
import json
import sys
from pathlib import Path

from ambilm.errors import AmbilmError, UserError
from ambilm.progress import say
from ambilm.settings import read_yaml, require_format
from ambilm.studies.evaluations import FORMAT, Evaluation
from ambilm.training.run import Run
from ambilm.training.world import join


def _evaluate(file: Path, run: Run) -> None:
    values = read_yaml(file)
    require_format(values.pop("format", None), FORMAT, file)
    evaluation = Evaluation.parse(file.stem, values)
    method = getattr(importlib.import_module(f"ambilm.evaluation.{evaluation.method}"), evaluation.method)
    result = method(run.path, evaluation.config)
    if join().leads:
        print(json.dumps(result))
        if not any(each["name"] == evaluation.label for each in run.evaluations()):
            raise UserError(f"The result could not be stored in {run.path}.")


if __name__ == "__main__":
    try:
        _evaluate(Path(sys.argv[1]), Run(Path(sys.argv[2])))
    except AmbilmError as error:
        if not error.told:
            say(f"error: {error}")
        sys.exit(error.exit_code)
