"""`ambilm.results`: a study's table of scores, for a user's own analysis."""

from pathlib import Path

from pandas import DataFrame

from ambilm.studies.graph import Study
from ambilm.studies.report.inputs import read_scores
from ambilm.studies.study import load_study

_COLUMNS = (
    *("run", "size", "objective", "seed", "budget", "share", "parameters", "tokens", "flops"),
    *("evaluation", "kind", "metric", "value", "stderr", "baseline", "higher_is_better"),
    *("control", "information", "stuck", "outdated", "unique_tokens"),
)


def results(study: Study | str | Path) -> DataFrame:
    """Return a row for each metric of each finished evaluation of a study, or of a study's file.

    `share` is how much of the run's budget had been spent, which is 1 but for an evaluation's `at`.
    """
    table = read_scores(study if isinstance(study, Study) else load_study(study))
    frame = DataFrame([score.as_row() for score in table.scores], columns=_COLUMNS)
    return frame.astype(dict.fromkeys(("budget", "flops", "stderr", "baseline", "control"), float))
