"""A study's scores without the test items that `ambilm overlap` found in its training data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ValidationError

from ambilm.errors import UserError
from ambilm.records.corpus_id import FINGERPRINT_LENGTH
from ambilm.settings import read_json, require_format
from ambilm.stats.items import Array, ItemScores
from ambilm.stats.paired import estimate
from ambilm.studies.report.scores import Score, ScoreTable

FORMAT = 1
KIND = "overlap"
_FEWEST_ITEMS = 2
_MOST_DROPPED = 0.1
"""The largest share of pseudo-values that may go. The items that overlap are the longer ones, so without many
of them an estimate drifts, and its interval is too narrow."""


class _FoundItem(BaseModel, defer_build=True):
    ids: list[int]


class _Source(BaseModel, defer_build=True):
    ids: list[int]
    found: list[_FoundItem]


class Overlap(BaseModel, defer_build=True):
    """What a report needs of a file that `ambilm overlap --out` wrote."""

    corpus: str
    fingerprint: str
    sources: list[_Source]


def read_overlap(path: Path) -> Overlap:
    values = read_json(path)
    if values.get("kind") != KIND:
        raise UserError(f"{path} is not what `ambilm overlap --out` writes.")
    require_format(values.get("format"), FORMAT, path)
    try:
        return Overlap.model_validate(values)
    except ValidationError:
        raise UserError(f"{path} is damaged. Remove it, and run `ambilm overlap` again.") from None


@dataclass(frozen=True)
class _Search:
    """One file or evaluation that was looked for in one corpus."""

    corpus: str
    ids: Array
    found: Array


@dataclass
class Exclusion:
    """The items that were found in a study's corpora, and what a reader must be told of leaving them out."""

    searches: list[_Search]
    corpora: Collection[str]
    """The fingerprints of the corpora that the study's runs read."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, files: Sequence[Path], corpora: Collection[str]) -> Self:
        """Read overlap files, each of which must be about one of the `corpora`."""
        searches = []
        for file in files:
            overlap = read_overlap(file)
            corpus = overlap.fingerprint[:FINGERPRINT_LENGTH]
            if corpora and corpus not in corpora:
                raise UserError(f"{file} is about {overlap.corpus}, which this study did not train on.")
            for source in overlap.sources:
                found = [id for item in source.found for id in item.ids]
                searches.append(_Search(corpus, np.array(source.ids), np.array(found)))
        return cls(searches, corpora)

    def apply(self, table: ScoreTable) -> ScoreTable:
        """Score the items that remain. A score for which that cannot be done is left out, with a note."""
        scores = []
        for score in table.scores:
            remaining = self._without_found_items(score)
            if remaining:
                control = score.control and self._without_found_items(score.control)
                scores.append(replace(remaining, control=control))
        return replace(table, scores=scores)

    def _without_found_items(self, score: Score) -> Score | None:
        subject = f"'{score.evaluation.name}'"
        items = score.item_scores()
        if items is None:
            self._note(f"{subject} has scores that were stored without their items, which are left out.")
            return None
        found = self._found_among(items, subject)
        if found is None:
            self._note(f"{subject} is left out: its items were not looked for, or are parts of one document.")
            return None
        if "/" not in score.metric:  # once for a benchmark, and not for each of its tasks
            self._note(f"{subject} is without {found.sum():,} of its {len(found):,} items.")
        if not found.any():
            return score

        metric = f"{score.metric} in {subject}"
        if (~found).sum() < _FEWEST_ITEMS or (items.pseudo and found.mean() > _MOST_DROPPED):
            self._note(f"{metric} is left out: too many items are gone. Evaluate on a file without them.")
            return None
        if items.pseudo:
            self._note(f"{metric} is no plain mean, so it is now an estimate, to first order.")
        dropped = np.flatnonzero(found)
        told = tuple(each for each in score.result.told if each != "test_items")  # which are now left out
        score = replace(score, result=replace(score.result, told=told))
        kept = items.without(dropped)
        baseline, of_baseline = score.measured.baseline, kept.of_baseline()
        if baseline and of_baseline:
            baseline = baseline._replace(value=float(of_baseline.values[0]))
        elif baseline:
            self._note("Baselines that have no score for each item are still those of all the items.")
        remaining = estimate([kept])
        measured = replace(score.measured, value=remaining.mean, stderr=remaining.stderr, baseline=baseline)
        return replace(score, measured=measured, dropped_items=dropped)

    def _found_among(self, items: ItemScores, subject: str) -> Array | None:
        """Mark the items that were found: [items]. Infilling's gaps go by their document, their cluster."""
        for ids in (items.ids, items.clusters):
            if ids is None:
                continue
            searches = [search for search in self.searches if np.isin(ids, search.ids).all()]
            if not searches:
                continue
            unsearched = set(self.corpora) - {search.corpus for search in searches}
            if unsearched:
                self._note(
                    f"{subject} was not looked for in {len(unsearched)} of {len(self.corpora)} corpora."
                )
            return np.isin(ids, np.concatenate([search.found for search in searches]))
        return None

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
