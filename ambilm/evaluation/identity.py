"""Which items a user's evaluation scored. `Metric.mean` is given only their scores, so this infers it."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ambilm.evaluation.base import Evaluation
from ambilm.evaluation.item_ids import content_ids
from ambilm.evaluation.results import Scores, identified, with_copies_as_one
from ambilm.records.provenance import Provenance

_OF_SCORING = {"kind", "samples", "r_bidir", "precision"}
"""The settings of ambilm's base classes that change how an item is scored, and never which."""


def source_of_items(config: Evaluation, made: Provenance, inputs: object) -> int:
    """A digest of all that could have chosen the items. Take it before `score`, which may alter `inputs`.

    That is the class, its settings, and its data by content: the files that the settings name, and unless
    the class lists those in `input_files`, also what its `read` returned.
    """
    chosen = {key: _content(value) for key, value in (made.settings or {}).items() if key not in _OF_SCORING}
    with suppress(RecursionError):  # inputs that refer to themselves
        return int(content_ids([(config.registered_name(), chosen, made.inputs or inputs)])[0])
    return int(content_ids([(config.registered_name(), chosen)])[0])


def identify_items(scores: Scores, source: int) -> Scores:
    """Items that have no identity get one from their `source` and their position.

    Items with one identity are copies, which add nothing to a metric's precision.
    """
    metrics = dict(scores.metrics)
    for name, metric in scores.metrics.items():
        if (items := metric.item_scores) and items.ids is None:
            metrics[name] = identified(metric, content_ids((source, i) for i in range(len(items.counts))))
    return replace(scores, metrics={name: with_copies_as_one(each) for name, each in metrics.items()})


def _content(setting: object) -> object:
    """A setting's value, with the digest of a file in place of its path."""
    if isinstance(setting, list):
        return list(map(_content, setting))
    with suppress(OSError, RuntimeError):  # a text that is too long to be a path, or starts with a tilde
        if isinstance(setting, str) and (path := Path(setting).expanduser()).is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return setting
