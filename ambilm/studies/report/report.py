"""`ambilm.report`: from a study's folder to figures, tables and one page, which also go to MLflow."""

import io
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.progress import say
from ambilm.studies.graph import Study
from ambilm.studies.job_record import TRAIN
from ambilm.studies.jobs.tracking import Unreachable, publish
from ambilm.studies.report import csv_files
from ambilm.studies.report.along import along_figure, training_figure
from ambilm.studies.report.answers import answers
from ambilm.studies.report.exclusion import Exclusion
from ambilm.studies.report.figures import overview_figure, scaling_figure
from ambilm.studies.report.findings import Findings, analyse
from ambilm.studies.report.inputs import StudyInputs, read_inputs
from ambilm.studies.report.latex import table_latex
from ambilm.studies.report.laws import law_metrics
from ambilm.studies.report.page import render_page
from ambilm.studies.report.tables import Table, make_table
from ambilm.studies.report.tuning import sensitivity_figure
from ambilm.studies.study import read_difference


@dataclass(frozen=True)
class Report:
    """What `report` wrote, and what it found."""

    page: Path
    files: Sequence[Path]
    table: Table
    answers: Mapping[str, str]
    """Who wins, in plain sentences, by the title of each column of the table."""
    verdicts: Sequence[Mapping[str, Any]]
    """The lines of verdicts.csv."""
    laws: Sequence[Mapping[str, Any]]
    """The lines of laws.csv."""


def report(
    study: Study, *, without: str | Path | Sequence[str | Path] = (), out: str | Path | None = None
) -> Report:
    """Write a report of whatever has finished, to `out` or else to `report/` in the study's folder.

    `without` takes files that `overlap` wrote. The items that those found are then left out of every score,
    and the report goes to `report-without-overlap/` and not to MLflow.
    """
    overlaps = [without] if isinstance(without, str | Path) else without
    diff = read_difference(study)
    inputs = read_inputs(diff)
    default_name = "report-without-overlap" if overlaps else "report"
    folder = Path(out).expanduser().absolute() if out else study.folder / default_name
    _require_writable(folder)
    if overlaps:
        exclusion = Exclusion.read([Path(file).expanduser() for file in overlaps], inputs.corpora)
        remaining = exclusion.apply(inputs.table)
        inputs = replace(inputs, table=remaining, cautions=[*exclusion.notes, *inputs.cautions])

    found = analyse(inputs.table, inputs.predict)
    table = make_table(found, inputs.jobs)
    said = answers(found)
    verdicts = csv_files.verdict_rows(found.rankings)
    laws = csv_files.law_rows(found.laws)
    figures = _draw(inputs, found)
    pngs = {name: _render(figure, "png") for name, figure in figures.items()}
    contents: dict[str, str | bytes] = {
        "index.html": render_page(inputs, found, said, table, pngs),
        "scores.csv": csv_files.scores_csv(found.table, inputs.jobs),
        "verdicts.csv": csv_files.verdicts_csv(verdicts),
        "laws.csv": csv_files.laws_csv(laws),
        "table.csv": csv_files.table_csv(table),
        "table.tex": table_latex(inputs.config.name, table, said),
    }
    if found.along:
        contents["along.csv"] = csv_files.along_csv(found)
    for name, figure in figures.items():
        contents[f"{name}.png"] = pngs[name]
        contents[f"{name}.pdf"] = _render(figure, "pdf")
    for caution in inputs.cautions:
        say(f"warning: {caution}")
    files = _replace_files(folder, contents)

    if inputs.tracked and not overlaps:
        try:
            by_slug = {column.slug: said[column.title] for column in found.columns if column.title in said}
            publish(diff, files, dict(law_metrics(found.laws)), verdicts=by_slug)
        except Unreachable as error:
            say(f"warning: {error}\nThe report is on disk. Run it again later to send it.")
    return Report(files[0], files, table, said, verdicts, laws)


def _draw(inputs: StudyInputs, found: Findings) -> dict[str, Figure]:
    """Draw every figure that has something to show, by the name of its files."""
    runs = {run.name for run in found.table.runs}
    broken = [job for job in inputs.jobs if job.state == "failed" and job.run in runs]

    def failed(*columns: str) -> list[str]:
        return list(dict.fromkeys(job.run for job in broken if job.task in (TRAIN, *columns)))

    figures = {"overview": overview_figure(found, failed(*inputs.config.evaluations))}
    for laws in found.laws:
        column = laws.column
        figures[f"scaling-{column.slug}"] = scaling_figure(found, laws, failed(column.evaluation.name))
    for column in found.along:
        figures[f"along-{column.slug}"] = along_figure(found, column, inputs.histories)
    figures["training"] = training_figure(found.table.runs, inputs.histories)
    figures["tuning"] = sensitivity_figure(inputs.choices)
    return {name: figure for name, figure in figures.items() if figure}


def _render(figure: Figure, format: str) -> bytes:
    content = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default Type 3 fonts
        figure.savefig(content, format=format, dpi=130)
    return content.getvalue()


def _require_writable(folder: Path) -> None:
    """Refuse a folder that cannot take the report, before the time is spent on working it out."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write the report to {folder}: {error.strerror}. Name another folder with --out."
        ) from None


def _replace_files(folder: Path, contents: Mapping[str, str | bytes]) -> list[Path]:
    """Write the files, and remove those that only the last report wrote. The user's own files stay."""
    listing = folder / ".written"
    before = listing.read_text().splitlines() if listing.is_file() else []
    for file in folder.iterdir():
        if file.name in before and file.name not in contents:
            file.unlink()
    for name, content in contents.items():
        write_atomically(folder / name, content)
    write_atomically(listing, "\n".join(contents))
    return [folder / name for name in contents]
