"""The tasks by name: what kind each is, which files and columns hold it, and how it is scored."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ambilm.errors import UserError
from ambilm.finetuning import metrics
from ambilm.finetuning.metrics import Metrics

Kind = Literal["classification", "regression", "choice", "qa", "seq2seq", "tagging", "contrastive"]


@dataclass(frozen=True)
class TaskSpec:
    kind: Kind
    metrics: Metrics
    """The first is the headline, by which trials are ranked."""
    texts: tuple[tuple[str, ...], ...] = ()
    """The column names that the text or the pair may have. The first that a file has is used."""
    label: tuple[str, ...] = ("label",)
    """The same, for the label."""
    classes: tuple[str, ...] = ()
    """Unset, those of the training data."""
    hub_classes: tuple[str, ...] = ()
    """The classes that the labels 0, 1 and so on stand for on the hub, where the publisher spells them."""
    columns: tuple[str, ...] | None = None
    """The columns of a file that has no header."""
    dev: Mapping[str, str] = field(default_factory=lambda: {"": "dev|val|valid|validation"})
    """For each dev file: the prefix of its metrics' names, and a regex for how the file's name begins."""
    symmetric: bool = False
    """Whether a pair has the same answer in either order."""

    @property
    def headline(self) -> str:
        return next(iter(self.metrics))

    def sort_key(self, headline_value: float) -> float:
        """Return a number that is lowest for the best value, and highest for a diverged trial's NaN."""
        if math.isnan(headline_value):
            return math.inf
        return -headline_value if self.metrics[self.headline].higher_is_better else headline_value


_ACCURACY = {"accuracy": metrics.accuracy}
_WITH_F1 = _ACCURACY | {"f1": metrics.binary_f1}
_CORRELATIONS = {"pearson": metrics.pearson, "spearman": metrics.spearman}
_BY_CLASS = _ACCURACY | {"macro_f1": metrics.macro_f1, "matthews": metrics.matthews}
_ROUGE = {"rouge_l": metrics.rouge_l, "rouge_1": metrics.rouge_1, "rouge_2": metrics.rouge_2}
_WITH_RMSE = _CORRELATIONS | {"rmse": metrics.rmse}
_WITH_MATCH = _ROUGE | {"exact_match": metrics.text_match}
_BY_ENTITY = {"f1": metrics.span_f1, "precision": metrics.span_precision, "recall": metrics.span_recall}
_BINARY, _ENTAILMENT = ("0", "1"), ("entailment", "not_entailment")
_SENTENCE, _PAIR = ("sentence",), ("sentence1", "sentence2")
_OWN_PAIRS = (("text", "text_pair"), _PAIR, ("premise", "hypothesis"), ("question", "sentence"))
_OWN_TEXTS = (*_OWN_PAIRS, ("text",), _SENTENCE)
_COLA_METRICS = {"matthews": metrics.matthews} | _ACCURACY
_COLA_COLUMNS = ("source", "label", "mark", "sentence")
_MNLI_CLASSES = ("contradiction", "entailment", "neutral")
_NLI, _HUB_NLI = ("premise", "hypothesis"), ("entailment", "neutral", "contradiction")
_MNLI_DEV = {"": "dev_matched|validation_matched", "mismatched/": "dev_mismatched|validation_mismatched"}
_SOURCES = (("source",), ("instruction",), ("input",))

TASKS = {
    "cola": TaskSpec("classification", _COLA_METRICS, (_SENTENCE,), classes=_BINARY, columns=_COLA_COLUMNS),
    "sst2": TaskSpec("classification", _ACCURACY, (_SENTENCE,), classes=_BINARY),
    "mrpc": TaskSpec(
        "classification",
        _WITH_F1,
        (("#1 String", "#2 String"), _PAIR),
        ("Quality", "label"),
        _BINARY,
        symmetric=True,
    ),
    "qqp": TaskSpec(
        "classification",
        _WITH_F1,
        (("question1", "question2"),),
        ("is_duplicate", "label"),
        _BINARY,
        symmetric=True,
    ),
    "stsb": TaskSpec("regression", _CORRELATIONS, (_PAIR,), ("score", "label"), symmetric=True),
    "mnli": TaskSpec(
        "classification",
        _ACCURACY,
        (_PAIR, _NLI),
        ("gold_label", "label"),
        _MNLI_CLASSES,
        _HUB_NLI,
        dev=_MNLI_DEV,
    ),
    "qnli": TaskSpec(
        "classification", _ACCURACY, (("question", "sentence"),), ("label",), _ENTAILMENT, _ENTAILMENT
    ),
    "rte": TaskSpec("classification", _ACCURACY, (_PAIR, _NLI), ("label",), _ENTAILMENT, _ENTAILMENT),
    "wnli": TaskSpec("classification", _ACCURACY, (_PAIR,), classes=_BINARY),
    "classification": TaskSpec("classification", _BY_CLASS, _OWN_TEXTS, ("label", "gold_label")),
    "regression": TaskSpec("regression", _WITH_RMSE, _OWN_TEXTS, ("label", "score")),
    "choice": TaskSpec("choice", _ACCURACY),
    "qa": TaskSpec("qa", {"f1": metrics.answer_f1, "exact_match": metrics.answer_match}),
    "seq2seq": TaskSpec("seq2seq", _WITH_MATCH, _SOURCES, ("target", "output", "response")),
    "tagging": TaskSpec("tagging", _BY_ENTITY, dev={"": "dev|val|valid|validation|devel|testa"}),
    "contrastive": TaskSpec(
        "contrastive", {"mrr": metrics.reciprocal_rank, "accuracy": metrics.ranked_first}, symmetric=True
    ),
}
_ALIASES = {"race": "choice", "multiplechoice": "choice", "squad": "qa", "ner": "tagging"}


def task_name(spelling: str) -> str:
    """`SST-2` is `sst2`."""
    plain = re.sub(r"[-_ ]", "", spelling.lower())
    return _ALIASES.get(plain, plain)


def find_files(task: str, data: str, dev_file: str | None) -> tuple[str, dict[str, str]]:
    """The training file, and the dev files by prefix. A folder may hold the task's own, as GLUE's does."""
    folder, dev = Path(data).expanduser(), {"": dev_file} if dev_file else {}
    if not folder.is_dir():
        return data, dev
    within = (path for path in _entries(folder) if path.is_dir() and task_name(path.name) == task)
    folder = next(within, folder)
    anywhere = task == "tagging"  # as in wnut17train.conll, emerging.dev.conll and eng.testa
    if (train := _file_named(folder, "train|training", anywhere)) is None:
        fix = "Give --data the training file."
        raise UserError(f"{folder} has no file or folder whose name begins with 'train'. {fix}")
    if not dev:
        found = {prefix: _file_named(folder, stems, anywhere) for prefix, stems in TASKS[task].dev.items()}
        dev = {prefix: file for prefix, file in found.items() if file and found[""]}
    return train, dev


def _file_named(folder: Path, stems: str, anywhere: bool) -> str | None:
    """The one entry whose name begins with a match of the regex `stems`, or has it `anywhere` as a word."""
    pattern = rf"{'(?<![a-z])' if anywhere else '^'}({stems})([-._ ]|$)"
    found = [path for path in _entries(folder) if re.search(pattern, path.name, re.IGNORECASE)]
    if anywhere and "train" not in stems:  # BioBERT's sets have a train_dev.tsv
        found = [path for path in found if "train" not in path.name.lower()]
    exact = [path for path in found if re.fullmatch(stems, path.stem, re.IGNORECASE)]
    found = exact or found  # MRPC has dev_ids.tsv beside dev.tsv
    if len(found) > 1:
        fix = "Name the files with --data and --dev, each a path or a quoted glob."
        raise UserError(f"{folder} has both {found[0].name} and {found[1].name}. {fix}")
    return str(found[0]) if found else None


def _entries(folder: Path) -> list[Path]:
    from ambilm.pipelines.readers.sources import is_hidden  # slow to import, and `--help` needs this module

    try:
        return sorted(path for path in folder.iterdir() if not is_hidden(path.name))
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from None
