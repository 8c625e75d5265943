"""A study's scores without the test items that `ambilm overlap` found in its training data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ambilm.errors import UserError
from ambilm.runs.checkpoints import last_saved
from ambilm.settings import read_json, require_format
from ambilm.stats.items import Array, ItemScores
from ambilm.stats.paired import estimate
from ambilm.studies.analysis.scores import Score
from ambilm.studies.study import Study

FORMAT = 1
KIND = "overlap"
_FEWEST_ITEMS = 2
_MOST_DROPPED = 0.1
"""Of the items behind pseudo-values. Those that overlap are the longer ones, so that without many of them an
estimate drifts, and its interval is too narrow."""


def read_overlap(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if record.get("kind") != KIND:
        raise UserError(f"{path} is not what `ambilm overlap --out` writes.")
    require_format(record.get("format"), FORMAT, path)
    return record


@dataclass(frozen=True)
class _Search:
    """One file or evaluation that was looked for in one corpus."""

    corpus: str
    ids: Array
    found: Array


@dataclass
class Exclusion:
    searches: list[_Search]
    corpora: set[str]
    """The fingerprints of those that the study's runs read."""
    notes: dict[str, None] = field(default_factory=dict)
    """What a reader must be told, in order and without repeats."""

    @classmethod
    def of(cls, study: Study, files: Sequence[Path]) -> "Exclusion":
        """Each of `files` must be about a corpus that the study's runs read."""
        saved = (last_saved(cell.run) for cell in study.cells if cell.run.exists())
        corpora = {each.fingerprint for record in saved if record for each in record.data or ()}
        searches = []
        for file in files:
            record = read_overlap(file)
            if (corpus := record["fingerprint"][:16]) not in corpora and corpora:
                raise UserError(f"{file} is about {record['corpus']}, which this study did not train on.")
            for source in record["sources"]:
                found = [id for item in source["found"] for id in item["ids"]]
                searches.append(_Search(corpus, np.array(source["ids"]), np.array(found)))
        return cls(searches, corpora)

    def apply(self, scores: Sequence[Score]) -> list[Score]:
        """The scores of the items that remain. Those that cannot be told are left out, with a note."""
        return [clean for score in scores if (clean := self._without(score))]

    def _without(self, score: Score) -> Score | None:
        subject, items = f"'{score.evaluation}'", score.result.item_scores(score.metric)
        if items is None:
            self._note(f"{subject} has scores that were stored without their items, which are left out.")
            return None
        if (dropped := self._dropped(items, subject)) is None:
            self._note(f"{subject} is left out: its items were not looked for, or are parts of one document.")
            return None
        if "/" not in score.metric:  # once for a benchmark, and not for each of its tasks
            self._note(f"{subject} is without {dropped.sum():,} of its {len(dropped):,} items.")
        if not dropped.any():
            return score
        kept, metric = ~dropped, f"{score.metric} in {subject}"
        if kept.sum() < _FEWEST_ITEMS or (items.pseudo and dropped.mean() > _MOST_DROPPED):
            self._note(f"{metric} is left out: too many items are gone. Evaluate on a file without them.")
            return None
        if items.pseudo:
            self._note(f"{metric} is no plain mean, so it is now an estimate, to first order.")
        if score.baseline is not None:
            self._note("Baselines are still those of all the items.")
        clusters = None if items.clusters is None else items.clusters[kept]
        ids, totals, counts = np.asarray(items.ids)[kept], items.totals[:, kept], items.counts[kept]
        items = replace(items, totals=totals, counts=counts, ids=ids, clusters=clusters)
        stderr = estimate([items]).stderr
        result = score.result.with_scores(score.metric, items, stderr)
        return replace(score, value=result.metrics[score.metric].value, stderr=stderr, result=result)

    def _dropped(self, items: ItemScores, subject: str) -> Array | None:
        """[items]. Infilling's gaps are known by their document, which is their cluster."""
        for ids in (each for each in (items.ids, items.clusters) if each is not None):
            if searches := [each for each in self.searches if np.isin(ids, each.ids).all()]:
                if lacking := self.corpora - {each.corpus for each in searches}:
                    self._note(
                        f"{subject} was not looked for in {len(lacking)} of {len(self.corpora)} corpora."
                    )
                return np.isin(ids, np.concatenate([each.found for each in searches]))
        return None

    def _note(self, text: str) -> None:
        self.notes[text] = None
