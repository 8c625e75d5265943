"""The table of runs by evaluation, and how it and the fits are written as CSV and LaTeX."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

from ambilm.studies.analysis.fits import mean_interval
from ambilm.studies.analysis.results import Column, Fit, Score
from ambilm.studies.job import TRAIN
from ambilm.studies.jobs.status import JobStatus
from ambilm.studies.study import Study


@dataclass(frozen=True)
class TableCell:
    """One size and objective under one column: a mean over seeds, or the reason why there is none."""

    mean: float | None = None
    reach: float | None = None
    """The half-width of the 95% interval over seeds."""
    best: bool = False
    note: str = ""

    @property
    def number(self) -> str:
        if self.mean is None:
            return ""
        digits = 3 if abs(self.mean) < 10 else 2
        spread = "" if self.reach is None else f" ± {self.reach:.{digits}f}"
        return f"{self.mean:.{digits}f}{spread}"

    @property
    def remark(self) -> str:
        return f" ({self.note})" if self.number and self.note else self.note


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[tuple[str, str, Sequence[TableCell]]]
    """Size, objective, and an entry for each heading."""
    errors: Sequence[float | None]
    """For each heading, the largest standard error of one score, from the size of the evaluation's data."""

    def texts(self) -> list[list[str]]:
        """The headings and the rows."""
        rows = (
            [size, objective, *(each.number + each.remark for each in entries)]
            for size, objective, entries in self.rows
        )
        return [["size", "objective", *self.headings], *rows]

    def footer(self) -> list[list[str]]:
        """One row for the errors, if there are any."""
        errors = [
            "" if each is None else f"{each:.2g}" if each < 10 else f"{each:.0f}" for each in self.errors
        ]
        return [["", "std. error", *errors]] if any(errors) else []


def make_table(study: Study, columns: Sequence[Column], states: Sequence[JobStatus]) -> Table:
    by_job = {(each.run, each.task): each.state for each in states}
    runs: dict[tuple[str, str], list[str]] = {}
    for cell in study.cells:
        runs.setdefault((cell.size, cell.objective), []).append(cell.name)
    rows: dict[tuple[str, str], list[TableCell]] = {key: [] for key in runs}
    for column in columns:
        entries = {}
        for key, names in runs.items():
            scores = [score for score in column.scores if score.run in names]
            seeds = [
                "failed"
                if by_job[name, column.evaluation] == "blocked" and by_job[name, TRAIN] == "failed"
                else by_job[name, column.evaluation]
                for name in names
            ]
            entries[key] = _table_cell(scores, seeds)
        for key, entry in entries.items():
            rivals = [
                each.mean for (size, _), each in entries.items() if size == key[0] and each.mean is not None
            ]
            best = len(rivals) > 1 and entry.mean == (min if column.lower_is_better else max)(rivals)
            rows[key].append(replace(entry, best=best and len(set(rivals)) > 1))
    headings = [
        f"{column.title} {'↓' if column.lower_is_better else '↑'}" if column.metric else column.title
        for column in columns
    ]
    errors = [max((each.stderr for each in column.scores if each.stderr), default=None) for column in columns]
    return Table(headings, [(*key, entries) for key, entries in rows.items()], errors)


def _table_cell(scores: Sequence[Score], states: Sequence[str]) -> TableCell:
    """`states` has the state of each seed's job, and `scores` the results of those that finished."""
    values = [score.value for score in scores]
    if not all(map(math.isfinite, values)):
        return TableCell(note="not finite")
    if values:
        failed = f", {states.count('failed')} failed" if "failed" in states else ""
        missing = f"{len(values)} of {len(states)} seeds{failed}"
        return TableCell(*mean_interval(values), note=missing if len(values) < len(states) else "")
    if "failed" in states:
        return TableCell(note="failed")
    if "not applicable" in states or "done" in states:  # done, but with a score of another kind
        return TableCell(note="n/a")
    return TableCell(note="pending" if {"waiting", "running"} & set(states) else "not run")


def table_csv(table: Table) -> str:
    return _csv(table.texts())


def scores_csv(study: Study, scores: Sequence[Score], states: Sequence[JobStatus]) -> str:
    """A line for each metric, and one for each evaluation that has no result."""
    names = [field.name for field in fields(Score) if field.name not in ("higher_is_better", "log_scale")]
    cells = {cell.name: cell for cell in study.cells}
    rows = [[*(getattr(score, name) for name in names), "done"] for score in scores]
    for each in states:
        if each.state != "done":
            cell = cells[each.run]
            known = {
                "run": cell.name,
                "size": cell.size,
                "objective": cell.objective,
                "seed": cell.seed,
                "evaluation": each.task,
            }
            rows.append([*map(known.get, names), each.state])
    return _csv([[*names, "state"], *rows])


def fits_csv(fits: Sequence[Fit]) -> str:
    law = ("coefficient", "exponent", "low", "high", "r_squared")
    rows = (
        [
            fit.column.evaluation,
            fit.column.fitted,
            fit.column.scores[0].kind,
            fit.objective,
            fit.axis,
            fit.points,
            *(fit.law and getattr(fit.law, name) for name in law),
            fit.refusal,
        ]
        for fit in fits
    )
    return _csv([["evaluation", "y", "kind", "objective", "x", "points", *law, "refusal"], *rows])


def table_latex(table: Table) -> str:
    def entry(each: TableCell) -> str:
        return (rf"\textbf{{{_latex(each.number)}}}" if each.best else _latex(each.number)) + _latex(
            each.remark
        )

    def row(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{ll{'r' * len(table.headings)}}}",
        r"\toprule",
    ]
    lines.append(row(map(_latex, ["Size", "Objective", *table.headings])))
    previous = None
    for size, objective, entries in table.rows:
        if size != previous:
            lines.append(r"\midrule")
        lines.append(row([_latex(size) if size != previous else "", _latex(objective), *map(entry, entries)]))
        previous = size
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _latex(text: str) -> str:
    symbols = {"±": r"$\pm$", "↓": r"$\downarrow$", "↑": r"$\uparrow$"}
    return re.sub(r"([_%&#$])", r"\\\1", text).translate(str.maketrans(symbols))


def _csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
