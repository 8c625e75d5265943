"""A report's CSV files: table.csv, scores.csv, verdicts.csv, along.csv and laws.csv."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from ambilm.stats.laws.law import VALUE_NAMES
from ambilm.stats.paired import Difference
from ambilm.studies.jobs.status import JobStatus
from ambilm.studies.report.findings import Findings
from ambilm.studies.report.laws import ColumnLaws, law_numbers
from ambilm.studies.report.scores import ScoreTable, run_fields
from ambilm.studies.report.tables import Table
from ambilm.studies.report.verdicts import Ranking

Row = Mapping[str, Any]

_SCORE_COLUMNS = (
    *("run", "size", "objective", "seed", "parameters", "tokens", "flops", "evaluation", "kind", "metric"),
    *("value", "stderr", "state", "budget", "baseline", "share", "higher_is_better"),
    *("control", "information", "stuck", "outdated", "unique_tokens"),
)
_VERDICT_COLUMNS = (
    *("evaluation", "metric", "size", "a", "b"),
    *(field.name for field in fields(Difference)),
    *("winner", "reason"),
)
_ALONG_COLUMNS = (
    *(
        "evaluation",
        "metric",
        "size",
        "objective",
        "share",
        "tokens",
        "flops",
        "seeds",
        "mean",
        "low",
        "high",
    ),
    *("leader", "lead", "lead_low", "lead_high", "stuck", "control"),
)
_LAW_COLUMNS = (
    *("evaluation", "y", "objective", "refusal", "runs"),
    *(name + end for name in VALUE_NAMES for end in ("", "_low", "_high")),
    *("passes", "held_out_error", "no_interval"),
)


def table_csv(table: Table) -> str:
    return _as_csv([*table.texts(), *table.footer()])


def scores_csv(table: ScoreTable, jobs: Sequence[JobStatus]) -> str:
    """Write a line for each score, and one for each job that has not given its result."""
    rows = [score.as_row() | {"state": "done"} for score in table.scores]
    runs = {run.name: run for run in table.runs}
    for job in jobs:
        if job.run in runs and job.state not in ("done", "outdated"):
            rows.append(run_fields(runs[job.run]) | {"evaluation": job.task, "state": job.state})
    return _rows_as_csv(_SCORE_COLUMNS, rows)


def verdict_rows(rankings: Sequence[Ranking]) -> list[Row]:
    """Make a row of each pair in each ranking. A number that is infinite is None."""
    rows: list[Row] = []
    for ranking in rankings:
        column = ranking.column
        subject = {"evaluation": column.evaluation.name, "metric": column.metric, "size": str(ranking.scale)}
        for (a, b), difference in ranking.differences.items():
            row: dict[str, Any] = subject | {"a": a, "b": b}
            for key, value in asdict(difference).items():
                row[key] = None if value in (math.inf, -math.inf) else value
            reason = " ".join(map(str, ranking.obstacles[a, b])) or None
            rows.append(row | {"winner": ranking.winner, "reason": reason})
    return rows


def verdicts_csv(rows: Sequence[Row]) -> str:
    return _rows_as_csv(_VERDICT_COLUMNS, rows)


def along_csv(found: Findings) -> str:
    """Write a line for each mean along training, with the lead over it of the objective that ends best."""
    rows = []
    for column in found.along:
        lead_over = {(lead.rival.run, lead.rival.share): lead for lead in found.leads[column]}
        for mean in sorted(found.means[column], key=lambda mean: mean.share):
            row: dict[str, Any] = {
                "evaluation": column.evaluation.name,
                "metric": column.metric,
                "size": str(mean.run.scale),
                "objective": mean.run.objective,
                "share": mean.share,
                "tokens": round(mean.at("tokens")),
                "flops": round(mean.at("flops")),
                "seeds": len(mean.scores),
                "mean": mean.value,
                "stuck": sum(score.stuck for score in mean.scores),
                "control": mean.control.value if mean.control else None,
            }
            if mean.half_width is not None:
                row |= {"low": mean.value - mean.half_width, "high": mean.value + mean.half_width}
            lead = lead_over.get((mean.run, mean.share))
            if lead:
                row |= {"leader": lead.leader.run.objective, "lead": lead.lead}
                row |= {"lead_low": lead.low, "lead_high": lead.high} if math.isfinite(lead.low) else {}
            rows.append(row)
    return _rows_as_csv(_ALONG_COLUMNS, rows)


def law_rows(every: Sequence[ColumnLaws]) -> list[Row]:
    """Make a row of each law, and of each refusal of one. Every row has all the keys."""
    rows: list[Row] = []
    for found in every:
        subject: dict[str, Any] = dict.fromkeys(_LAW_COLUMNS)
        subject |= {"evaluation": found.column.evaluation.name, "y": found.column.loss_name}
        for objective, law in found.laws.items():
            no_interval = law.form.why_no_interval(law.runs.scales.keys())
            rows.append(subject | {"objective": objective, "no_interval": no_interval} | law_numbers(law))
        for objective, reason in found.refused.items():
            rows.append(subject | {"objective": objective, "refusal": reason})
    return rows


def laws_csv(rows: Sequence[Row]) -> str:
    return _rows_as_csv(_LAW_COLUMNS, rows)


def _rows_as_csv(columns: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [[row.get(column) for column in columns] for row in rows]
    return _as_csv([columns, *lines])


def _as_csv(lines: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()
