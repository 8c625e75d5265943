"""The table of objectives by evaluation, which the terminal, the page, table.tex and table.csv all show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ambilm.studies.diff import FINISHED
from ambilm.studies.job_record import TRAIN
from ambilm.studies.jobs.status import JobStatus
from ambilm.studies.report.columns import INEXACT, Column
from ambilm.studies.report.findings import Findings
from ambilm.studies.report.means import SeedMean
from ambilm.studies.report.scores import RunLabel, Scale, group_by
from ambilm.studies.report.wording import listed

_Jobs = Mapping[tuple[str, str], JobStatus]
"""Each job's status, by its run and task."""


@dataclass(frozen=True)
class TableCell:
    """One size and objective under one column: a mean over seeds, or the reason why there is none."""

    mean: float | None = None
    reach: float | None = None
    """The number after "±", which is half of the 95% interval."""
    best: bool = False
    """Whether it has earned the verdict over every other objective."""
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
    """A row for each size and objective, and a column for each shown metric."""

    headings: Sequence[str]
    rows: Sequence[tuple[str, str, Sequence[TableCell]]]
    """Each row's size and objective, and its entry under each heading."""
    errors: Sequence[float | None]
    """The largest standard error of one score under each heading, from the size of the evaluation's data."""
    baselines: Sequence[str]
    """The baseline under each heading with its name, or an empty text."""
    legend: str
    """The sentence that says what the means are over, and what "±" is."""

    @property
    def caption(self) -> str:
        """The text under a table that can show bold."""
        return (
            f"{self.legend} Bold marks an objective that beats every other of its size in a paired test over "
            "seeds and items, corrected for all the report's verdicts, with sides that learnt and were "
            "treated alike. n/a is a score that the objective cannot give, or that the study does not ask of "
            "that size."
        )

    def texts(self) -> list[list[str]]:
        """Return the headings and the rows."""
        lines = [["size", "objective", *self.headings]]
        for size, objective, cells in self.rows:
            lines.append([size, objective, *(cell.number + cell.remark for cell in cells)])
        return lines

    def footer(self) -> list[list[str]]:
        """Return a row for the baselines and one for the standard errors, if there are any."""
        rows = {"baseline": self.baselines, "std. error": [_error_text(error) for error in self.errors]}
        return [["", name, *texts] for name, texts in rows.items() if any(texts)]


def make_table(found: Findings, jobs: Sequence[JobStatus]) -> Table:
    by_task = {(job.run, job.task): job for job in jobs}
    rows = []
    for scale, of_scale in group_by(found.table.runs, lambda run: run.scale).items():
        for objective, seeds in group_by(of_scale, lambda run: run.objective).items():
            cells = [_cell(found, column, seeds, by_task) for column in found.columns]
            rows.append((str(scale), objective, cells))
        rows += _control_rows(found, scale)

    return Table(
        headings=[_heading(column) for column in found.columns],
        rows=rows,
        errors=[_largest_error(column) for column in found.columns],
        baselines=[describe_baseline(column) for column in found.columns],
        legend=_legend(found),
    )


def _legend(found: Findings) -> str:
    sides = group_by(found.table.runs, lambda run: run.side).values()
    counts = sorted({len(seeds) for seeds in sides})
    over = f"{counts[0]} to {counts[-1]} seeds" if len(counts) > 1 else f"{counts[0]} seeds"
    if counts == [1]:
        over = "one seed, which ranks these runs and not the objectives"
    sentences = [f"Means over {over}. ± is half of the 95% interval over {found.intervals_over}."]
    unlabelled = [column for column in found.columns if column.information and not column.qualifier]
    for information, columns in group_by(unlabelled, lambda column: column.information).items():
        titles = listed([f"'{column.title}'" for column in columns])
        sentences.append(f"Under {titles}, every model was {' and '.join(information)}.")
    return " ".join(sentences)


def _control_rows(found: Findings, scale: Scale) -> list[tuple[str, str, list[TableCell]]]:
    """Make a row of each control that stands beside the objectives of this scale."""
    cells: dict[str, list[TableCell]] = {}
    for index, column in enumerate(found.columns):
        of_scale = [mean for mean in found.means[column] if mean.run.scale == scale]
        controlled = [mean for mean in of_scale if mean.control]
        for served in group_by(controlled, lambda mean: mean.control and mean.control.run).values():
            control = served[0].control
            assert control
            note = "control"
            if len(served) < len(of_scale):
                note += f" for {listed([mean.run.objective for mean in served])}"
            row = cells.setdefault(control.run.objective, [TableCell() for _ in found.columns])
            row[index] = TableCell(control.value, control.half_width, note=note)
    return [(str(scale), name, row) for name, row in cells.items()]


def describe_baseline(column: Column) -> str:
    """Write it as in `0.045 (unigram)`. Runs with other corpora or tokenizers can each have their own."""
    known = sorted({score.measured.baseline for score in column.scores if score.measured.baseline})
    if not known:
        return ""
    ends = dict.fromkeys(TableCell(baseline.value).number for baseline in (known[0], known[-1]))
    names = dict.fromkeys(baseline.name for baseline in known)
    return f"{' to '.join(ends)} ({', '.join(names)})"


def _heading(column: Column) -> str:
    if not column.scores:
        return column.title
    return f"{column.title} {'↑' if column.higher_is_better else '↓'}"


def _largest_error(column: Column) -> float | None:
    return max((score.measured.stderr for score in column.scores if score.measured.stderr), default=None)


def _error_text(error: float | None) -> str:
    if error is None:
        return ""
    return f"{error:.2g}" if error < 10 else f"{error:.0f}"


def _cell(found: Findings, column: Column, seeds: Sequence[RunLabel], jobs: _Jobs) -> TableCell:
    failed = sum(_has_failed(run, column, jobs) for run in seeds)
    mean = next((mean for mean in found.means[column] if mean.run in seeds), None)
    if mean is None:
        return TableCell(note="failed" if failed else _why_no_mean(column, seeds, jobs))

    notes = []
    if len(mean.scores) < len(seeds):
        notes.append(f"{len(mean.scores)} of {len(seeds)} seeds")
        if failed:
            notes.append(f"{failed} failed")
    kind = mean.scores[0].result.kind
    if kind in INEXACT and not column.inexact:
        notes.append(f"by {INEXACT[kind]}")
    notes += _faults(mean)
    has_new_runs = not all(run.earlier_rules for run in found.table.runs)
    if mean.mixes_recipes:
        notes.append("mixes the settings of 0.1.0 and today's")
    elif has_new_runs and any(run.earlier_rules for run in mean.runs):
        notes.append("begun under 0.1.0")
    if not mean.run.competes:
        notes.append("own budget")
    wins = found.winner(column, mean.run.scale) == mean.run.objective
    return TableCell(mean.value, mean.half_width, wins, ", ".join(notes))


def _faults(mean: SeedMean) -> list[str]:
    """List in a few words each what keeps a mean from a verdict."""
    notes = []
    stuck = sum(score.stuck for score in mean.scores)
    if stuck:
        how_many = f"{stuck} of {len(mean.scores)} " if stuck < len(mean.scores) else ""
        notes.append(f"{how_many}stuck at the unigram loss")
    if any(score.result.outdated for score in mean.scores):
        notes.append("outdated")
    if mean.unbeaten:
        notes.append("at baseline" if mean.unbeaten == "baseline" else "not above the control")
    elif mean.lacks_control:
        notes.append("no control")
    return notes


def _has_failed(run: RunLabel, column: Column, jobs: _Jobs) -> bool:
    training = jobs[run.name, TRAIN].state
    evaluation = jobs[run.name, column.evaluation.name].state
    return evaluation == "failed" or (evaluation == "blocked" and training == "failed")


def _why_no_mean(column: Column, seeds: Sequence[RunLabel], jobs: _Jobs) -> str:
    if any(score.run in seeds for score in column.scores):
        return "not finite"
    evaluations = [jobs[run.name, column.evaluation.name] for run in seeds]
    # One that is done and not in this column has a score of another kind.
    if any(job.state in FINISHED for job in evaluations):
        return "n/a"
    return "pending" if any(job.active for job in evaluations) else "not run"
