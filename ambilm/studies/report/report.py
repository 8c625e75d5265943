"""From a study's folder to figures, tables and one page, which also go to MLflow."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.progress import say
from ambilm.studies.analysis.exclusion import Exclusion
from ambilm.studies.analysis.findings import Findings
from ambilm.studies.analysis.results import Fit
from ambilm.studies.job import TRAIN
from ambilm.studies.jobs.status import JobStatus, status
from ambilm.studies.jobs.tracking import Unreachable, publish
from ambilm.studies.report import tables
from ambilm.studies.report.along import along_figure
from ambilm.studies.report.answers import answers
from ambilm.studies.report.figures import overview_figure, scaling_figure, training_figure
from ambilm.studies.report.latex import table_latex
from ambilm.studies.report.law_tables import laws_csv
from ambilm.studies.report.page import render_page
from ambilm.studies.report.tuning import sensitivity_figure
from ambilm.studies.study import Study


@dataclass(frozen=True)
class Report:
    page: Path
    files: Sequence[Path]
    table: tables.Table
    fits: Sequence[Fit]
    answers: Mapping[str, str]
    """By the title of each column of the table: who wins, in plain sentences."""
    verdicts: Sequence[Mapping[str, Any]]
    """The lines of verdicts.csv."""


def report(study: Study, *, without: str | Path | Sequence[str | Path] = ()) -> Report:
    """Write `report/` in the study's folder from whatever has finished. The rest is shown as unfinished.

    `without` takes files that `overlap` wrote. The items that those found are then left out of every score,
    and the report goes to `report-without-overlap/` and not to MLflow.
    """
    study = study.current()
    names = {cell.name for cell in study.cells}
    every = status(study)
    states = [each for each in every if each.run in names]
    if all(each.state in ("new", "not applicable") for each in every):
        raise UserError(f"Nothing has been submitted in {study.folder}. Start with `ambilm submit`.")
    overlaps = [
        Path(each).expanduser() for each in ([without] if isinstance(without, str | Path) else without)
    ]
    found = Findings.of(study, Exclusion.of(study, overlaps) if overlaps else None)
    table, verdicts = (
        tables.make_table(study, found.columns, found.contests, states),
        tables.verdicts([*found.frontier, *found.contests]),
    )
    said = answers(found.columns, found.frontier or found.contests)

    figures = _draw(study, found, states)
    pictures = {name: _render(figure, "png") for name, figure in figures.items()}
    contents: dict[str, str | bytes] = {
        "index.html": render_page(study, found, said, table, pictures, every),
        "scores.csv": tables.scores_csv(study, found.scores, states),
        "verdicts.csv": tables.verdicts_csv(verdicts),
        "laws.csv": laws_csv(found.laws),
        "fits.csv": tables.fits_csv(found.fits),
        "table.csv": tables.table_csv(study, found.scores, states),
        "table.tex": table_latex(study, table, tables.caption_of(study, found.columns)),
        **{f"{name}.png": picture for name, picture in pictures.items()},
        **{f"{name}.pdf": _render(figure, "pdf") for name, figure in figures.items()},
    }
    for warning in found.cautions:
        say(f"warning: {warning}")
    files = _replace_files(study.folder / ("report-without-overlap" if overlaps else "report"), contents)

    if (
        not overlaps
        and study.cells[0].config.tracking.enabled
        and any(cell.run.exists() for cell in study.cells)
    ):
        try:
            publish(study, files, _exponents(found.fits))
        except Unreachable as error:
            say(f"warning: {error}\nThe report is on disk. Run it again later to send it.")
    return Report(files[0], files, table, found.fits, said, verdicts)


def _draw(study: Study, found: Findings, states: Sequence[JobStatus]) -> dict[str, Figure]:
    """By the names of their files."""

    def failed(*tasks: str) -> list[str]:
        broken = (each for each in states if each.state == "failed" and each.task in (TRAIN, *tasks))
        return list(dict.fromkeys(each.run for each in broken))

    figures = {}
    if scored := [column for column in found.columns if column.scores]:
        figures["overview"] = overview_figure(
            study, scored, found.contests, failed(*study.config.evaluations)
        )
    for laws in found.laws:
        figures[f"scaling-{laws.column.slug}"] = scaling_figure(
            study, laws, found.contests, failed(laws.column.evaluation)
        )
    for column in found.along:
        figures[f"along-{column.slug}"] = along_figure(study, column)
    if training := training_figure(study):
        figures["training"] = training
    if sensitivity := sensitivity_figure(study):
        figures["tuning"] = sensitivity
    return figures


def _render(figure: Figure, format: str) -> bytes:
    content = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default Type 3 fonts
        figure.savefig(content, format=format, dpi=130)
    return content.getvalue()


def _replace_files(folder: Path, contents: dict[str, str | bytes]) -> list[Path]:
    """Also removes what the last report wrote and this one does not, and leaves the user's files alone."""
    folder.mkdir(exist_ok=True)
    listing = folder / ".written"
    before = listing.read_text().splitlines() if listing.is_file() else []
    for file in folder.iterdir():
        if file.name in before and file.name not in contents:
            file.unlink()
    for name, content in contents.items():
        write_atomically(folder / name, content)
    write_atomically(listing, "\n".join(contents))
    return [folder / name for name in contents]


def _exponents(fits: Sequence[Fit]) -> dict[str, float]:
    return {
        f"fit/{fit.column.slug}/{fit.axis}/{fit.objective}/{name}": getattr(fit.law, name)
        for fit in fits
        if fit.law
        for name in ("exponent", "low", "high")
    }
