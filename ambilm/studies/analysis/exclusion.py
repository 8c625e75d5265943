"""A study's scores without the test items that `ambilm overlap` found in its training data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ambilm.comparison.statistics import estimate
from ambilm.errors import UserError
from ambilm.evaluation.item_scores import KEY, Array, ItemScores, pack, unpack
from ambilm.runs.checkpoints import last_saved
from ambilm.settings import read_json, require_format
from ambilm.studies.analysis.scores import Score
from ambilm.studies.study import Study

FORMAT = 1
KIND = "overlap"
_FEWEST_ITEMS = 2


def read_overlap(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if record.get("kind") != KIND:
        raise UserError(f"{path} is not what `ambilm overlap --out` writes.")
    require_format(record.get("format"), FORMAT, path)
    return record


@dataclass
class Exclusion:
    sources: list[tuple[Array, Array]]
    """For each file or evaluation that was looked for: the ids of all its items, and of those found."""
    notes: dict[str, None] = field(default_factory=dict)
    """What a reader must be told, in order and without repeats."""

    @classmethod
    def of(cls, study: Study, files: Sequence[Path]) -> "Exclusion":
        """Each of `files` must be about a corpus that the study's runs read."""
        saved = (last_saved(cell.run) for cell in study.cells if cell.run.exists())
        trained_on = {each.split()[1] for record in saved if record for each in record.data or ()}
        records = [read_overlap(file) for file in files]
        for file, record in zip(files, records, strict=True):
            if trained_on and record["fingerprint"][:16] not in trained_on:
                raise UserError(
                    f"{file} is about {record['corpus']}, which this study's runs did not train on."
                )
        sources = [
            (np.array(source["ids"]), np.array([id for item in source["found"] for id in item["ids"]]))
            for record in records
            for source in record["sources"]
        ]
        exclusion = cls(sources)
        if unchecked := trained_on - {record["fingerprint"][:16] for record in records}:
            exclusion.notes[
                f"{len(unchecked)} of the {len(trained_on)} corpora were not searched for items."
            ] = None
        return exclusion

    def apply(self, scores: Sequence[Score]) -> list[Score]:
        """The scores of the items that remain. Those that cannot be told are left out, with a note."""
        return [clean for score in scores if (clean := self._without(score))]

    def _without(self, score: Score) -> Score | None:
        subject, items = f"'{score.evaluation}'", unpack(score.result, score.metric)
        if items is None or (dropped := self._dropped(items)) is None:
            self.notes[f"{subject} is left out: its items were not among those that were looked for."] = None
            return None
        if (kept := ~dropped).sum() < _FEWEST_ITEMS or not items.counts[kept].sum():
            subject += f" ({score.metric})" if "/" in score.metric else ""
            self.notes[f"{subject} is left out: too few of its items are not in the training data."] = None
            return None
        if "/" not in score.metric:  # once for a benchmark, and not for each of its tasks
            self.notes[f"{subject} is without {dropped.sum():,} of its {len(dropped):,} items."] = None
        if not dropped.any():
            return score
        if score.baseline is not None:
            self.notes["Baselines are still those of all the items."] = None
        if items.pseudo:
            self.notes[
                f"In {subject}, a metric that is no plain mean is then an estimate, to first order."
            ] = None
        items = replace(
            items,
            totals=items.totals[:, kept],
            counts=items.counts[kept],
            ids=np.asarray(items.ids)[kept],
            clusters=None if items.clusters is None else items.clusters[kept],
        )
        value = float(items.values.mean())
        result = {**score.result, "metrics": {**score.result["metrics"], score.metric: value}}
        result[KEY] = pack({score.metric: items})
        return replace(score, value=value, stderr=estimate([items]).stderr, result=result)

    def _dropped(self, items: ItemScores) -> Array | None:
        """[items]. Infilling's gaps are known by their document, which is their cluster."""
        for ids in (items.ids, items.clusters):
            if ids is not None and (
                lists := [found for known, found in self.sources if np.isin(ids, known).all()]
            ):
                return np.isin(ids, np.concatenate(lists))
        return None
