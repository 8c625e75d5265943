"""The report as one HTML page that needs no other file."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from ambilm import __version__
from ambilm.objectives import Objective
from ambilm.objectives.combined.variants import Variant
from ambilm.studies.analysis.results import AXES, Column, Fit
from ambilm.studies.jobs.status import JobStatus
from ambilm.studies.planning.plan import as_written
from ambilm.studies.report.tables import Table, TableCell
from ambilm.studies.study import Study

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd } p { max-width: 52rem } img { max-width: 100% }
.wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: left; vertical-align: top } th { vertical-align: bottom }
tbody { border-top: 1px solid #999 } tbody tr:hover { background: #f3f3f3 }
.numbers td { white-space: nowrap } .numbers :is(td, th):nth-child(n+3) { text-align: right }
.quiet { color: #666 } .failed { color: #b00020; font-weight: 600 } summary { cursor: pointer }
"""
_READING = (
    "Each entry is a mean over seeds, with its 95% interval (Student's) where there are two or more. Bold "
    "is the best mean of its size, whether or not the intervals overlap. n/a is a score that the objective "
    "cannot give. The standard error is the largest of any one run's score in that column."
)
_CAVEATS = {
    "bound": "A diffusion model's bound is for a text of known length, so it has its own column.",
    "pseudo": "A pseudo-likelihood reads both sides of each token, so it does not compare with a likelihood.",
}


def render_page(
    study: Study,
    table: Table,
    fits: Sequence[Fit],
    figures: Mapping[str, bytes],
    columns: Sequence[Column],
    states: Sequence[JobStatus],
) -> str:
    """`figures` are PNG files, by their names."""
    finished = sum(each.state == "done" and each.task == "train" for each in states)
    matched = {
        "tokens": " Objectives of one size train on equal tokens"
        + (", but an ending may have a budget of its own." if study.config.endings else "."),
        "flops": " Objectives of one size train on equal FLOPs.",
    }
    parts = [
        f"<h1>{escape(study.name)}</h1>",
        f"<p>{finished} of {len(study.cells)} runs have finished: {len(study.config.sizes)} size(s) × "
        f"{len(study.objectives)} objective(s) × {len(study.config.seeds)} seed(s)."
        f"{matched.get(study.config.match, '')}</p>",
        _unfinished(states),
    ]
    if columns:
        note = " ".join([_READING, *{_CAVEATS[each.inexact]: None for each in columns if each.inexact}])
        parts += ["<h2>Results</h2>", _results(table), f'<p class="quiet">{escape(note)}</p>']
    if "overview" in figures:
        parts.append(_image(figures["overview"], "Every evaluation, by objective"))
    for column in columns:
        if figure := figures.get(f"scaling-{column.slug}"):
            parts += [f"<h2>{escape(column.title)}</h2>", _image(figure, column.title)]
            parts.append(_fits(column, [fit for fit in fits if fit.column is column]))
    if "training" in figures:
        parts += ["<h2>Training</h2>", _image(figures["training"], "Training loss against tokens")]
    parts += [_glossary(study), _not_applicable(study, states), f'<p class="quiet">ambilm {__version__}</p>']
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(study.name)}</title><style>{_STYLE}</style>"
    )
    return "\n".join(["<!doctype html>", '<html lang="en">', head, *filter(None, parts), "</html>\n"])


def _results(table: Table) -> str:
    def entry(each: TableCell) -> str:
        number = f"<b>{escape(each.number)}</b>" if each.best else escape(each.number)
        style = "failed" if "failed" in each.note else "quiet"
        return number + f'<span class="{style}">{escape(each.remark)}</span>' * bool(each.note)

    groups: dict[str, list[list[str]]] = {}
    for size, objective, entries in table.rows:
        rows = groups.setdefault(size, [])
        rows.append([escape(size) * (not rows), escape(objective), *map(entry, entries)])
    errors = [[f'<span class="quiet">{text}</span>' for text in row] for row in table.footer()]
    headings = [re.sub(" (?=[↓↑])", "\N{NO-BREAK SPACE}", heading) for heading in table.headings]
    return _table(["Size", "Objective", *headings], [*groups.values(), errors], "numbers")


def _fits(column: Column, fits: Sequence[Fit]) -> str:
    if not any(fit.law for fit in fits):
        return f'<p class="quiet">No power law is fitted: {escape(str(fits[0].refusal))}.</p>'
    rows: dict[str, list[str]] = {}
    for fit in fits:
        law = fit.law
        text = (
            f"{law.exponent:.3f} [{law.low:.3f}, {law.high:.3f}]"
            if law
            else f'<span class="quiet">not fitted: {escape(str(fit.refusal))}</span>'
        )
        rows.setdefault(fit.objective, [escape(fit.objective), str(fit.points)]).append(text)
    headings = ["Objective", "Runs", *(f"x = {axis.replace('flops', 'FLOPs')}" for axis in AXES)]
    return (
        f"<p>The dotted curves are fits of {escape(column.fitted)} = a · x<sup>b</sup>. "
        f"The exponent b, with its 95% bootstrap interval:</p>{_table(headings, [rows.values()], 'numbers')}"
    )


def _glossary(study: Study) -> str:
    """What the labels stand for, for a reader who has the page and not the study file."""
    objectives = {cell.objective: _describe(cell.config.objective) for cell in study.cells}
    evaluations = {
        label: ", ".join([each.method, *(f"{key}={value}" for key, value in each.values.items())])
        for label, each in study.evaluations.items()
    }
    groups = [[list(map(escape, row)) for row in each.items()] for each in (objectives, evaluations)]
    return f"<h2>What the names mean</h2>{_table(['Objective or evaluation', ''], groups)}"


def _describe(objective: Objective) -> str:
    if not isinstance(objective, Variant) or objective.final_mask_rate is not None:
        return str(as_written(objective))
    only_masks = objective.predict == "masks" or objective.attention == "bidirectional"
    targets = ["next tokens"] * (not only_masks) + [f"{objective.mask_rate:.0%} masked tokens"] * bool(
        objective.mask_rate
    )
    attention = (
        "a bidirectional prefix" if objective.attention == "prefix" else f"{objective.attention} attention"
    )
    return f"predicts {' and '.join(targets)}, with {attention}"


def _unfinished(states: Sequence[JobStatus]) -> str:
    """Evaluations that only wait for their run are left out."""
    trained = {each.run for each in states if each.task == "train" and each.state == "done"}
    rows = [
        [
            escape(each.run),
            escape(each.task),
            f'<span class="{each.state}">{each.state}</span>',
            escape(each.detail or ""),
        ]
        for each in states
        if each.state not in ("done", "not applicable") and (each.task == "train" or each.run in trained)
    ]
    return f"<h2>Not finished</h2>{_table(['Run', 'Job', 'State', 'Detail'], [rows])}" if rows else ""


def _not_applicable(study: Study, states: Sequence[JobStatus]) -> str:
    objectives = {cell.name: cell.objective for cell in study.cells}
    rows = {
        (each.task, objectives[each.run], str(each.detail)): None
        for each in states
        if each.state == "not applicable"
    }
    table = _table(["Evaluation", "Objective", "Reason"], [[list(map(escape, row)) for row in rows]])
    return f"<details><summary>Why some evaluations do not apply</summary>{table}</details>" if rows else ""


def _table(headings: Sequence[str], groups: Iterable[Iterable[Sequence[str]]], style: str = "") -> str:
    """The cells of `groups` are HTML."""

    def row(cells: Iterable[str], tag: str = "td") -> str:
        return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>\n"

    body = "".join(f"<tbody>{''.join(map(row, rows))}</tbody>" for rows in groups)
    head = row(map(escape, headings), "th")
    return f'<div class="wide"><table class="{style}"><thead>{head}</thead>{body}</table></div>'


def _image(png: bytes, description: str) -> str:
    width = int.from_bytes(png[16:20]) * 2 // 3  # from its header; at two thirds, its text matches the page's
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{escape(description)}" width="{width}" src="{source}">'
