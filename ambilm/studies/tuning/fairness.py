"""Keeping the items that choose a study's settings apart from those that it reports."""

from pathlib import Path
from typing import Any

from ambilm.errors import UserError, error_prefix
from ambilm.evaluation.builtin.zeroshot import ZeroshotConfig
from ambilm.evaluation.texts import TextEvaluation
from ambilm.finetuning.config import FinetuneConfig
from ambilm.studies.config import StudyConfig
from ambilm.studies.evaluations import Entry, parse_entry

_Items = set[tuple[object, str | None]]
"""Sources, each with one part of it or, for all of it, None."""


def choosing_entry(study: StudyConfig) -> Entry | None:
    """What `tune.by` names, on the validation part of its text or on its dev file."""
    if not (study.tune and (by := study.tune.by)):
        return None
    label, values = (by, study.evaluations.get(by, {})) if isinstance(by, str) else ("by", by)
    with error_prefix("In tune.by"):
        entry = parse_entry(label, values)
        if entry.second_model() in study.objectives:
            raise UserError(f"It needs the run of {entry.second_model()}, which follows the trials.")
    if isinstance(entry.config, TextEvaluation):
        return parse_entry(label, {**values, "part": "validation"})
    if isinstance(entry.config, FinetuneConfig):
        return parse_entry(label, {key: value for key, value in values.items() if key != "test"})
    return entry


def reported_entry(study: StudyConfig, label: str) -> Entry:
    """With `tune`, one on the text that chooses gets its test part, and any other overlap is refused."""
    entry = parse_entry(label, values := study.evaluations[label])
    if not study.tune:
        return entry
    chosen: _Items = {(_place(source.path), "validation") for source in study.data}  # by the validation loss
    chosen |= _items(by, study) if (by := choosing_entry(study)) else set()
    if isinstance(entry.config, TextEvaluation) and _overlap(_items(entry, study), chosen):
        entry = parse_entry(label, {"part": "test"} | values)
    if _overlap(_items(entry, study), chosen):
        fix = "Give `by` data of its own, as in `by: {method: zeroshot, data: dev.jsonl}`."
        if isinstance(entry.config, FinetuneConfig):
            fix = "Give that a `test` file which no trial reads."
        elif isinstance(entry.config, TextEvaluation):
            fix = "Remove its `part`."
        raise UserError(f"The trials would choose on the items that '{label}' reports. {fix}")
    return entry


def _items(entry: Entry, study: StudyConfig) -> _Items:
    """What its headline is measured on."""
    config: Any = entry.config
    if isinstance(config, TextEvaluation):
        texts = [config.data] if config.data else [source.path for source in study.data]
        return {(_place(text), None if config.part == "all" else config.part) for text in texts}
    if isinstance(config, FinetuneConfig):
        file = config.test or config.dev
        return {(_place(file), None) if file else (_place(config.data), config.task)}
    if isinstance(config, ZeroshotConfig) and not config.data:
        return {("lm-eval", task) for task in config.tasks or [None]}
    return {(_place(each), None) for each in config.input_locations().values()} or {(entry.method, None)}


def _overlap(ours: _Items, theirs: _Items) -> bool:
    return any(a == b and (None in (i, j) or i == j) for a, i in ours for b, j in theirs)


def _place(location: str) -> Path:
    return Path(location).expanduser().resolve()
