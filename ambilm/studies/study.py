"""A study is a plan (graph.py), a snapshot (state.py) and their difference (diff.py). These read them."""

from pathlib import Path

from ambilm.studies.diff import StudyDiff, difference
from ambilm.studies.graph import Choices, Study, build_study
from ambilm.studies.spec import read_spec
from ambilm.studies.state import read_snapshot


def load_study(path: str | Path) -> Study:
    """Read a study file and check the settings of every run and evaluation in it.

    Its folder is not read, so this is the plan of a study that has yet to begin.
    """
    return build_study(read_spec(path), Choices())


def read_difference(study: Study, queue: bool = True) -> StudyDiff:
    """Read a study's folder, and SLURM's queue unless `queue` is False, and compare them with its plan."""
    return difference(study.spec, read_snapshot(study, queue))
