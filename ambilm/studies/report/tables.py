"""The table of runs by evaluation, and how it and the fits are written as CSV."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ambilm.stats.paired import Difference
from ambilm.studies.analysis.fits import mean_interval
from ambilm.studies.analysis.results import INEXACT, Column, Fit, arrange, group_by
from ambilm.studies.analysis.scores import Score
from ambilm.studies.analysis.verdicts import Contest
from ambilm.studies.cells import Cell
from ambilm.studies.job import TRAIN
from ambilm.studies.jobs.status import ACTIVE, JobStatus
from ambilm.studies.study import Study

_SCORE_COLUMNS = (
    *("run", "size", "objective", "seed", "parameters", "tokens", "flops"),
    *("evaluation", "kind", "metric", "value", "stderr", "state", "budget", "baseline"),
)
_CAPTION = (
    "Means over {seeds}, ± half of the 95% interval over {over}. Bold marks an objective that beats "
    "every other of its size in a paired test, corrected for the number of pairs. n/a is a score that the "
    "objective cannot give, or that the study does not ask of that size."
)


@dataclass(frozen=True)
class TableCell:
    """One size and objective under one column: a mean over seeds, or the reason why there is none."""

    mean: float | None = None
    reach: float | None = None
    """The half-width of the 95% interval over seeds and items."""
    best: bool = False
    """Whether it has been shown to beat every other objective."""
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
    baselines: Sequence[str] = ()
    """For each heading, its baseline and that one's name, if it has one."""

    def texts(self) -> list[list[str]]:
        """The headings and the rows."""
        rows = (
            [size, objective, *(each.number + each.remark for each in entries)]
            for size, objective, entries in self.rows
        )
        return [["size", "objective", *self.headings], *rows]

    def footer(self) -> list[list[str]]:
        """A row for the baselines and one for the errors, if there are any."""
        errors = [
            "" if each is None else f"{each:.2g}" if each < 10 else f"{each:.0f}" for each in self.errors
        ]
        return [
            ["", name, *row]
            for name, row in (("baseline", self.baselines), ("std. error", errors))
            if any(row)
        ]


def make_table(
    study: Study, columns: Sequence[Column], held: Sequence[Contest], states: Sequence[JobStatus]
) -> Table:
    by_job = {(each.run, each.task): each.state for each in states}
    by_place = {(id(contest.column), contest.scale): contest for contest in held}
    rows = [
        (
            scale,
            name,
            [_table_cell(column, by_place.get((id(column), scale)), seeds, by_job) for column in columns],
        )
        for scale, of_scale in group_by(study.cells, "scale").items()
        for name, seeds in group_by(of_scale, "objective").items()
    ]
    headings = [
        f"{column.title} {'↓' if column.lower_is_better else '↑'}" if column.metric else column.title
        for column in columns
    ]
    errors = [max((each.stderr for each in column.scores if each.stderr), default=None) for column in columns]
    return Table(headings, rows, errors, list(map(baseline_of, columns)))


def baseline_of(column: Column) -> str:
    """As in `0.045 (unigram)`. Runs with other corpora or tokenizers can each have their own."""
    if not (
        known := sorted({(s.baseline, s.baseline_name) for s in column.scores if s.baseline is not None})
    ):
        return ""
    ends = dict.fromkeys(TableCell(value).number for value, _ in (known[0], known[-1]))
    return f"{' to '.join(ends)} ({', '.join(dict.fromkeys(str(name) for _, name in known))})"


def _table_cell(
    column: Column, contest: Contest | None, seeds: Sequence[Cell], by_job: Mapping[tuple[str, str], str]
) -> TableCell:
    """The mean over `seeds`. `by_job` has each job's state, by run and task.

    Without a `contest`, the interval is over seeds alone.
    """
    runs = [cell.name for cell in seeds]
    values = [score.value for score in column.scores if score.run in runs]
    jobs = [(by_job[run, TRAIN], by_job[run, column.evaluation]) for run in runs]
    states = ["failed" if (train, own) == ("failed", "blocked") else own for train, own in jobs]
    if not all(map(math.isfinite, values)):
        return TableCell(note="not finite")
    failed = f", {states.count('failed')} failed" if "failed" in states else ""
    missing = f"{len(values)} of {len(states)} seeds{failed}" if len(values) < len(states) else ""
    if contest and (standing := (contest.standings | contest.aside).get(name := seeds[0].objective)):
        notes = {
            missing: bool(missing),
            f"by {INEXACT.get(kind := standing.scores[0].kind)}": kind in INEXACT and not column.inexact,
            "at baseline": standing.at_baseline,
            "own budget": not seeds[0].competes,
        }
        note = ", ".join(text for text, holds in notes.items() if holds)
        return TableCell(standing.mean, standing.reach, contest.winner == name and not contest.gaps, note)
    if values:
        return TableCell(*mean_interval(values), note=missing)
    if "failed" in states:
        return TableCell(note="failed")
    if "not applicable" in states or "done" in states:  # done, but with a score of another kind
        return TableCell(note="n/a")
    return TableCell(note="pending" if ACTIVE & set(states) else "not run")


def table_csv(study: Study, scores: Sequence[Score], states: Sequence[JobStatus]) -> str:
    """Scripts read it, so it keeps one form: a column for each kind, and with one seed a bare number."""
    return as_csv(make_table(study, arrange(study, scores, split_accuracies=True), (), states).texts())


def scores_csv(study: Study, scores: Sequence[Score], states: Sequence[JobStatus]) -> str:
    """A line for each metric, and one for each evaluation that has no result."""
    cells = {cell.name: cell for cell in study.cells}
    rows = [vars(score) | {"state": "done", "baseline": score.baseline} for score in scores]
    for each in states:
        if each.state != "done":  # its cell gives the size, the objective, the seed and the budget
            rows.append(
                vars(cells[each.run]) | {"run": each.run, "evaluation": each.task, "state": each.state}
            )
    return as_csv([_SCORE_COLUMNS, *(map(row.get, _SCORE_COLUMNS) for row in rows)])


def verdicts(held: Sequence[Contest]) -> list[dict[str, Any]]:
    """An entry for each pair of each contest. A number that is infinite is None."""
    return [
        {
            "evaluation": contest.column.evaluation,
            "metric": contest.column.metric,
            "size": contest.scale,
            "a": a,
            "b": b,
        }
        | {key: None if value in (math.inf, -math.inf) else value for key, value in vars(difference).items()}
        for contest in held
        for (a, b), difference in contest.differences.items()
    ]


def verdicts_csv(entries: Sequence[Mapping[str, Any]]) -> str:
    header = ["evaluation", "metric", "size", "a", "b", *(field.name for field in fields(Difference))]
    return as_csv([header, *(map(entry.get, header) for entry in entries)])


def fits_csv(fits: Sequence[Fit]) -> str:
    law = ("coefficient", "exponent", "low", "high", "r_squared")
    rows = []
    for fit in fits:
        kind = next(score.kind for score in fit.column.scores if score.objective == fit.objective)
        subject = (fit.column.evaluation, fit.column.fitted, kind, fit.objective)
        numbers = (getattr(fit.law, name, None) for name in law)
        rows.append([*subject, fit.axis, fit.points, *numbers, fit.refusal])
    return as_csv([["evaluation", "y", "kind", "objective", "x", "points", *law, "refusal"], *rows])


def intervals_over(columns: Sequence[Column]) -> str:
    """What the ± and the error bars cover."""
    if all(score.has_items for column in columns for score in column.scores):
        return "seeds and items"
    return "seeds and items (without item scores: over seeds, or with one seed over items)"


def caption_of(study: Study, columns: Sequence[Column]) -> str:
    count = len(study.config.seeds)
    seeds = f"{count} seeds" if count > 1 else "one seed, which ranks only these runs"
    return _CAPTION.format(seeds=seeds, over=intervals_over(columns))


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
