"""The report as one HTML page that needs no other file. Its layout and wording are in page.html."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from ambilm import __version__
from ambilm.errors import without_secrets
from ambilm.io.units import short
from ambilm.objectives import Objective
from ambilm.objectives.combined.variants import Variant
from ambilm.studies.analysis.findings import Findings
from ambilm.studies.job import TRAIN
from ambilm.studies.jobs.status import JobStatus
from ambilm.studies.planning.plan import as_written
from ambilm.studies.report import law_tables
from ambilm.studies.report.answers import ONE_SEED, rests_on_one_seed
from ambilm.studies.report.tables import Table, caption_of
from ambilm.studies.study import Study

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
    # The page is for sharing, and any value may hold a URL: a setting, or an error from a job's log.
    finalize=lambda value: without_secrets(value) if type(value) is str and "://" in value else value,
)


def render_page(
    study: Study,
    found: Findings,
    answers: Mapping[str, str],
    table: Table,
    figures: Mapping[str, bytes],
    states: Sequence[JobStatus],
) -> str:
    """`figures` are PNG files, by their names."""
    trained = {each.run for each in states if each.task == TRAIN and each.state == "done"}
    started = (each for each in states if each.task == TRAIN or each.run in trained)
    objective_of = {cell.name: cell.objective for cell in study.cells}  # which leaves out any trials
    refused = (each for each in states if each.state == "not applicable" and each.run in objective_of)
    return _TEMPLATES.get_template("page.html").render(
        version=__version__,
        study=study,
        results=table,
        caption=caption_of(study, found.columns),
        found=found,
        answers=answers,
        one_seed=ONE_SEED if rests_on_one_seed(found.contests) else None,
        rows=law_tables,
        images={name: _embedded(png) for name, png in figures.items()},
        trained=trained & objective_of.keys(),
        short=short,
        unfinished=[each for each in started if each.state not in ("done", "not applicable")],
        not_applicable=dict.fromkeys((each.task, objective_of[each.run], each.detail) for each in refused),
        # What the labels stand for, for a reader who has the page and not the study file.
        objectives={cell.objective: _describe(cell.config.objective) for cell in study.cells},
        evaluations={
            label: ", ".join([each.method, *(f"{key}={value}" for key, value in each.values.items())])
            for label, each in study.evaluations.items()
            if each.share == 1
        },
    )


def _describe(objective: Objective) -> str:
    if not isinstance(objective, Variant) or objective.final_mask_rate is not None:
        return str(as_written(objective))
    only_masks = objective.predict == "masks" or objective.attention == "bidirectional"
    targets = [] if only_masks else ["next tokens"]
    if objective.mask_rate:
        targets.append(f"{objective.mask_rate:.0%} masked tokens")
    kind = objective.attention
    attention = "a bidirectional prefix" if kind == "prefix" else f"{kind} attention"
    return f"predicts {' and '.join(targets)}, with {attention}"


def _embedded(png: bytes) -> dict[str, Any]:
    pixels = int.from_bytes(png[16:20])  # the width, from the PNG's header
    # At two thirds of that, the figure's text is the size of the page's.
    return {"width": pixels * 2 // 3, "base64": base64.b64encode(png).decode()}
