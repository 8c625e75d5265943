"""Keeping the items that choose a study's settings apart from those that it reports.

Their locations are compared when the study's file is read, and their content before a job starts.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ambilm.errors import UserError, error_prefix
from ambilm.evaluation.builtin.zeroshot import ZeroshotConfig
from ambilm.evaluation.texts import TextEvaluation, raw_texts
from ambilm.finetuning.config import FinetuneConfig
from ambilm.pipelines.corpus.copies import plain_text
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.studies.config import StudyConfig
from ambilm.studies.evaluations import Entry, parse_entry

_Items = set[tuple[object, str | None]]
"""Sources, each with one part of it or, for all of it, None."""
_MOST_SHARED = 0.05
"""The share of the smaller set of items that may be in the other. Published splits have a few in common."""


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


def require_other_items(
    by: Entry | None, reported: Iterable[Entry], validated_on: Collection[Corpus]
) -> None:
    """Refuse a reported evaluation whose items, wherever they lie, are those that the trials choose on.

    `validated_on` has the corpora on whose validation part the trials' loss is measured.
    """
    corpora = [*validated_on, _corpus_of(by) if by else None]
    fingerprints = {corpus.fingerprint for corpus in corpora if corpus}
    chosen = _texts(by) if by else set()
    for entry in reported:
        problem = f"The trials would choose on the items that '{entry.label}' reports"
        corpus = _corpus_of(entry)
        if corpus and corpus.fingerprint in fingerprints and entry.config.settings().get("part") != "test":
            raise UserError(f"{problem}, since they read the same corpus. Give it `part: test`.")
        texts = _texts(entry) if by and chosen and not _are_two_parts(by, entry) else set()
        shared = len(texts & chosen)
        if shared > _MOST_SHARED * min(len(texts), len(chosen)):
            fix = "Give `by` data that no reported evaluation has."
            raise UserError(f"{problem}: {shared:,} of its {len(texts):,} are among theirs. {fix}")


def _are_two_parts(by: Entry, reported: Entry) -> bool:
    """Tell whether they divide one text alike. Its parts then share no document, whatever lines recur."""
    ours, theirs = by.config, reported.config
    if not (isinstance(ours, TextEvaluation) and isinstance(theirs, TextEvaluation)):
        return False
    return theirs.part == "test" and (ours.data, ours.split) == (theirs.data, theirs.split)


def _corpus_of(entry: Entry) -> Corpus | None:
    if isinstance(entry.config, TextEvaluation) and entry.config.data:
        with suppress(UserError):
            return Corpus.open(entry.config.data)
    return None


def _texts(entry: Entry) -> set[str]:
    """Read what an evaluation's headline is measured on, as far as that is in files that can be read."""
    from ambilm.finetuning.reading.splits import as_test_items, read_splits

    config, texts = entry.config, list[str]()
    with suppress(UserError):  # the job that needs a bad file is refused by itself
        if isinstance(config, FinetuneConfig):
            splits = read_splits(config, lambda note: None)
            texts = [item.texts[0] for item in as_test_items(splits.test or splits.dev[""])]
        elif not isinstance(config, TextEvaluation):
            texts = [" ".join(item.texts) for item in config.test_items() or ()]
        elif config.data and not _corpus_of(entry):
            for _, document in raw_texts(config.data, config):
                texts += document.splitlines()  # since two entries may divide one file differently
    return set(map(plain_text, texts)) - {""}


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
