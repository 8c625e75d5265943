"""The table of runs by evaluation, and how it and the fits are written as CSV and LaTeX."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace

from ambilm.studies.analysis.fits import mean_interval
from ambilm.studies.analysis.results import Column, Fit, Score, group_by
from ambilm.studies.job import TRAIN
from ambilm.studies.jobs.status import ACTIVE, JobStatus
from ambilm.studies.study import Cell, Study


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
    rows = []
    for size, of_size in group_by(study.cells, "size").items():
        groups = group_by(of_size, "objective")
        by_column = []
        for column in columns:
            entries = [_table_cell(column, seeds, by_job) for seeds in groups.values()]
            by_column.append(_mark_best(entries, column.lower_is_better))
        rows += [(size, name, [each[row] for each in by_column]) for row, name in enumerate(groups)]
    headings = [
        f"{column.title} {'↓' if column.lower_is_better else '↑'}" if column.metric else column.title
        for column in columns
    ]
    errors = [max((each.stderr for each in column.scores if each.stderr), default=None) for column in columns]
    return Table(headings, rows, errors)


def _mark_best(entries: Sequence[TableCell], lower_is_better: bool) -> list[TableCell]:
    """Among the objectives of one size. None is best if all their means are equal."""
    means = sorted({each.mean for each in entries if each.mean is not None}, reverse=not lower_is_better)
    return [replace(each, best=len(means) > 1 and each.mean == means[0]) for each in entries]


def _table_cell(column: Column, seeds: Sequence[Cell], by_job: Mapping[tuple[str, str], str]) -> TableCell:
    """The mean over `seeds`. `by_job` has each job's state, by run and task."""
    runs = [cell.name for cell in seeds]
    values = [score.value for score in column.scores if score.run in runs]
    jobs = [(by_job[run, TRAIN], by_job[run, column.evaluation]) for run in runs]
    states = ["failed" if (train, own) == ("failed", "blocked") else own for train, own in jobs]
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
    return TableCell(note="pending" if ACTIVE & set(states) else "not run")


def scores_csv(study: Study, scores: Sequence[Score], states: Sequence[JobStatus]) -> str:
    """A line for each metric, and one for each evaluation that has no result."""
    names = [field.name for field in fields(Score) if field.name not in ("higher_is_better", "log_scale")]
    cells = {cell.name: cell for cell in study.cells}
    rows = [[*(getattr(score, name) for name in names), "done"] for score in scores]
    for each in states:
        if each.state != "done":  # its cell gives the size, the objective and the seed
            known = vars(cells[each.run]) | {"run": each.run, "evaluation": each.task}
            rows.append([*map(known.get, names), each.state])
    return as_csv([[*names, "state"], *rows])


def fits_csv(fits: Sequence[Fit]) -> str:
    law = ("coefficient", "exponent", "low", "high", "r_squared")
    rows = []
    for fit in fits:
        subject = (fit.column.evaluation, fit.column.fitted, fit.column.scores[0].kind, fit.objective)
        numbers = (getattr(fit.law, name, None) for name in law)
        rows.append([*subject, fit.axis, fit.points, *numbers, fit.refusal])
    return as_csv([["evaluation", "y", "kind", "objective", "x", "points", *law, "refusal"], *rows])


def table_latex(table: Table) -> str:
    def entry(each: TableCell) -> str:
        return (rf"\textbf{{{each.number}}}" if each.best else each.number) + each.remark

    def row(*cells: str) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{ll{'r' * len(table.headings)}}}"]
    lines += [r"\toprule", row("Size", "Objective", *table.headings)]
    previous = None
    for size, objective, entries in table.rows:
        if size != previous:
            lines.append(r"\midrule")
        lines.append(row(size if size != previous else "", objective, *map(entry, entries)))
        previous = size
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _latex(text: str) -> str:
    symbols = {"±": r"$\pm$", "↓": r"$\downarrow$", "↑": r"$\uparrow$"}
    return re.sub(r"([_%&#$])", r"\\\1", text).translate(str.maketrans(symbols))


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
