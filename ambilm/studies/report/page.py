"""The report as one HTML page that needs no other file. Its layout and wording are in page.html."""

import base64
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jinja2

from ambilm import __version__
from ambilm.errors import without_secrets
from ambilm.io.units import short
from ambilm.stats.laws import words
from ambilm.stats.laws.law import Prediction
from ambilm.stats.laws.runs import Unfit
from ambilm.studies.diff import FINISHED
from ambilm.studies.job_record import TRAIN
from ambilm.studies.report.findings import Findings
from ambilm.studies.report.inputs import StudyInputs
from ambilm.studies.report.laws import ColumnLaws
from ambilm.studies.report.scores import group_by
from ambilm.studies.report.tables import Table

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
    # The page is for sharing, and any value may hold a URL: a setting, or an error from a job's log.
    finalize=lambda value: without_secrets(value) if type(value) is str and "://" in value else value,
)


class _Image(NamedTuple):
    width: int
    base64: str


def render_page(
    study: StudyInputs, found: Findings, answers: Mapping[str, str], table: Table, pngs: Mapping[str, bytes]
) -> str:
    """Fill in page.html. `pngs` has the figures, by the names of their files."""
    objective_of = {run.name: run.objective for run in found.table.runs}  # it has no trials
    trained = {job.run for job in study.jobs if job.task == TRAIN and job.state == "done"}
    unfinished = []
    not_applicable = []
    for job in study.jobs:
        if job.state == "not applicable":
            if job.run in objective_of:
                not_applicable.append((job.task, objective_of[job.run], job.detail))
        elif job.state not in FINISHED and (job.task == TRAIN or job.run in trained):
            unfinished.append(job)
    return _TEMPLATES.get_template("page.html").render(
        version=__version__,
        study=study,
        found=found,
        answers=answers,
        cautions=study.cautions,
        results=table,
        images={name: _embedded(png) for name, png in pngs.items()},
        trained=trained & objective_of.keys(),
        unfinished=unfinished,
        not_applicable=dict.fromkeys(not_applicable),
        short=short,
        words=words,
        formulas_of=_formulas,
        law_rows=_law_rows,
        prediction_rows=_prediction_rows,
        notes_of=_notes,
        refusals_of=_refusals,
    )


def _formulas(found: ColumnLaws) -> list[str]:
    return list(dict.fromkeys(words.formula(law) for law in found.laws.values()))


def _law_rows(found: ColumnLaws) -> Iterator[list[str]]:
    """Yield each objective with its number of runs, and its values."""
    for objective, law in found.laws.items():
        values = [words.spell(value) if value else "" for value in law.values.values()]
        yield [objective, str(len(law.runs)), *values]


def _prediction_rows(found: ColumnLaws) -> Iterator[list[str]]:
    """Yield an objective, a question to its law, and the answer in the column's own unit."""
    for objective, law in found.laws.items():
        asked: list[tuple[str, Prediction | Unfit]] = []
        for flops, optimum in found.optima[objective].items():
            where = f" at {flops:.3g} FLOPs" if isinstance(optimum, Unfit) else ""
            asked.append((f"Compute-optimal{where}", optimum))
        largest = law.optimum_at_largest_budget()
        if largest and not asked:
            asked.append(("Compute-optimal", largest))
        if objective in found.predictions:
            asked.append(("Predicted", found.predictions[objective]))
        for title, answer in asked:
            if isinstance(answer, Unfit):
                yield [objective, title, f"Refused: {answer}.", "", ""]
            else:
                yield [objective, *words.describe_prediction(title, answer, found.column.from_loss)]


def _notes(found: ColumnLaws) -> dict[str, str]:
    notes = []
    for objective, law in found.laws.items():
        if law.held_out:
            notes.append((objective, words.describe_held_out(law.held_out)))
        notes += [(objective, note) for note in law.notes]
    return _objectives_by_text(notes)


def _refusals(found: ColumnLaws) -> dict[str, str]:
    return _objectives_by_text(list(found.refused.items()))


def _objectives_by_text(texts: list[tuple[str, str]]) -> dict[str, str]:
    """Give each text once, with the objectives that it is about."""
    groups = group_by(texts, lambda pair: pair[1])
    return {text: ", ".join(objective for objective, _ in pairs) for text, pairs in groups.items()}


def _embedded(png: bytes) -> _Image:
    pixels = int.from_bytes(png[16:20])  # the width, from the PNG's header
    # At two thirds of that, the figure's text is the size of the page's.
    return _Image(pixels * 2 // 3, base64.b64encode(png).decode())
