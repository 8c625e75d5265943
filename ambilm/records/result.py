"""The result of an evaluation or of a fine-tuning, and the files that it is kept in.

A run keeps a result as a small JSON header, `NAME.json`, and its item scores as `NAME.DIGEST.npz`. The header
names that file and is written last. So a reader, or a crash, finds either the old result or the new, whole.
"""

import hashlib
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from ambilm import __version__
from ambilm.errors import UserError
from ambilm.io.atomic import sync, write_atomically
from ambilm.records import migrate
from ambilm.records.corrections import CORRECTIONS, fault_of
from ambilm.records.item_store import (
    READ_ERRORS,
    IndexEntry,
    ItemStore,
    ReadArrays,
    arrays_in_npz,
    arrays_in_text,
)
from ambilm.records.provenance import Provenance, Stale, Wanted
from ambilm.settings import require_format
from ambilm.stats.items import Array, ItemScores

FORMAT = 2
ITEMS_KEY = "packed_scores"
"""The key under which a result's dictionary has its item scores."""

BaselineName = Literal["unigram", "chance", "majority"]
Told = Literal["length", "candidates", "rest_of_answer", "test_items"]
"""What a model may have been shown beside the questions."""
TOLD: dict[Told, str] = {
    "length": "told the answer's length",
    "candidates": "given another model's candidates",
    "rest_of_answer": "shown part of the answer",
    "test_items": "trained on some of the test items",
}
ResultDict = dict[str, Any]
"""A result as public functions return it and `--json` prints it."""

_ACCURACY_NAMES = re.compile(r"(.*/)?(acc|acc_norm|acc_bytes|acc_mutual_info|accuracy|exact_match|f1|mcc)")
_FIX = "Restore it, or remove it and evaluate again."


class Baseline(NamedTuple):
    """What a model that ignores the context scores on the same items, and how that model answers."""

    value: float
    name: BaselineName


@dataclass(frozen=True)
class StoredMetric:
    """All that a result's header says of one metric."""

    value: float
    stderr: float | None
    higher_is_better: bool | None
    """None if the evaluation did not say."""
    log_scale: bool = False
    """Whether it is the exponential of a loss, as a perplexity is."""
    baseline: Baseline | None = None
    is_accuracy: bool = False
    """Whether it judges answers, so that it compares between kinds of likelihood."""
    has_items: bool = False
    """Whether `Result.item_scores` has scores for it."""


@dataclass(frozen=True)
class Result:
    """What was measured on one model. Holding one costs only its header."""

    name: str
    evaluation: str
    model: str
    step: int | None
    kind: str
    """The kind of likelihood that the metrics rest on, `finetuned`, or `none`."""
    metrics: Mapping[str, StoredMetric]
    """The metrics by name, the headline first."""
    stderr_by: str
    """What the errors are taken over, in the singular."""
    settings: Mapping[str, Any]
    provenance: Provenance
    in_study: bool = False
    """Whether a study's job made it."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """The keys that the evaluation added."""
    version: str = __version__
    items: ItemStore | None = field(default=None, compare=False, repr=False)
    """None if it was made before results kept their item scores."""
    told: tuple[Told, ...] = ()
    """What the model was shown beside the questions."""
    scorer_revision: int = len(CORRECTIONS)
    """How many of the `CORRECTIONS` it was made with."""

    @property
    def headline(self) -> str:
        return next(iter(self.metrics))

    @property
    def outdated(self) -> str | None:
        """The fault of the scorer that made it, if that has since been corrected.

        It ends the sentence "Its result was made with ...".
        """
        return fault_of(self)

    @property
    def information(self) -> tuple[str, ...]:
        """Labels for what the model was given beyond the whole questions, or short of them.

        Two results share a verdict only if these are equal.
        """
        labels = [TOLD[each] for each in self.told]
        if self.cut_to:
            labels.append(f"given texts cut to {self.cut_to} tokens")
        return tuple(labels)

    @property
    def cut_to(self) -> int | None:
        """The length to which an evaluation cut its prompts or texts, if it had to cut any."""
        count = self.details.get("truncated")
        if not (isinstance(count, int) and count):  # a fine-tuning has a count for each split
            return None
        length: int | None = self.details.get("window") or self.details.get("max_length")
        return length

    @property
    def why_no_verdict(self) -> str | None:
        """Say why no verdict at all may rest on this result, as a clause that has no subject."""
        if self.outdated:
            return f"is outdated, as it was made with {self.outdated}"
        if "rest_of_answer" in self.told:
            return "was made by showing the model part of the answer"
        if "test_items" in self.told:
            return "was made on documents that the model was trained on"
        return None

    def item_scores(self, metric: str) -> ItemScores | None:
        """Read the item scores of a metric, or return None if it has none. Nothing is cached."""
        if self.items is None or metric not in self.items.index:
            return None
        try:
            scores = self.items.load(metric)
            if scores.adds_up_to(self.metrics[metric].value):
                return scores
            problem = "they do not add up to it"
        except FileNotFoundError as error:
            raise UserError(
                f"The item scores of '{self.name}' are in {error.filename}, which is missing. "
                "Put it back beside the result, or evaluate again."
            ) from None
        except READ_ERRORS as error:
            problem = f"{type(error).__name__}: {error}"
        raise UserError(
            f"The item scores of {metric} in '{self.name}' are damaged ({problem}). Evaluate again."
        )

    def why_stale(self, wanted: Wanted) -> Stale | None:
        """Say why this is not the `wanted` result, or return None if it still stands."""
        if self.evaluation != wanted.evaluation:
            return Stale("evaluation", f"another evaluation, {self.evaluation}")
        difference = self.provenance.difference(wanted.provenance)
        if difference:
            return difference
        if self.outdated:
            return Stale("method", self.outdated)
        if not self.provenance.by_content and migrate.had_another_prompt(self.details, wanted.layout):
            return Stale("method", "a prompt that has since been corrected")
        return None

    def numbers(self) -> dict[str, float]:
        """Return each metric's value under its name, followed by its standard error as `NAME_stderr`."""
        numbers = {}
        for name, metric in self.metrics.items():
            numbers[name] = metric.value
            if metric.stderr is not None:
                numbers[f"{name}_stderr"] = metric.stderr
        return numbers

    def as_dict(self) -> ResultDict:
        """Return the public form, which stands alone since it holds the item scores."""
        if self.items is None:
            return self._header()
        return self._header(arrays=self.items.as_text())

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], source: object = "The result") -> Self:
        """Open what `as_dict` returned, in this release or an earlier one."""
        header = _parse_header(values, source)
        texts = header.packed_scores.arrays if header.packed_scores else []
        return cls._of_header(header, partial(arrays_in_text, texts))

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read the header of a stored or printed result, of any format. Nothing is written."""
        try:
            values = json.loads(migrate.result_without_arrays(file))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is damaged ({error}). {_FIX}") from None
        header = _parse_header(values, file)
        if header.packed_scores and header.packed_scores.file:
            return cls._of_header(header, partial(arrays_in_npz, file.with_name(header.packed_scores.file)))
        return cls._of_header(header, partial(_arrays_in_json, file))

    def write(self, file: Path) -> None:
        """Store the result as `file` and its item scores beside it, in the place of any that is there."""
        replaced = _item_files(file)
        if self.items and self.items.index:
            content = self.items.as_npz()
            item_file = file.with_suffix(f".{hashlib.sha256(content).hexdigest()[:16]}.npz")
            write_atomically(item_file, content)
            sync(file.parent)
            replaced.discard(item_file)
            header = self._header(file=item_file.name)
        else:
            header = self._header()
        write_atomically(file, json.dumps(header, indent=2) + "\n")
        sync(file.parent)
        for path in replaced:
            path.unlink(missing_ok=True)

    def _header(self, **where: Any) -> dict[str, Any]:
        """Return the result as JSON values. `where` holds the arrays, or names their file."""
        metrics = self.metrics.items()
        header = {
            "format": FORMAT,
            "ambilm_version": self.version,
            "name": self.name,
            "evaluation": self.evaluation,
            "model": self.model,
            "step": self.step,
            "kind": self.kind,
            "told": list(self.told),
            "scorer_revision": self.scorer_revision,
            "metrics": self.numbers(),
            "higher_is_better": {name: metric.higher_is_better for name, metric in metrics},
            "log_scale": [name for name, metric in metrics if metric.log_scale],
            "stderr_by": self.stderr_by,
            "baselines": {name: metric.baseline._asdict() for name, metric in metrics if metric.baseline},
            **self.details,
            "settings": dict(self.settings),
            "provenance": asdict(self.provenance),
        }
        if self.in_study:
            header["in_study"] = True
        if self.items is not None:
            index = {name: asdict(entry) for name, entry in self.items.index.items()}
            header[ITEMS_KEY] = {"metrics": index, **where}
        return header

    @classmethod
    def _of_header(cls, header: "_Header", read_arrays: ReadArrays) -> Self:
        index = header.packed_scores.metrics if header.packed_scores else {}
        metrics = {}
        for name, direction in header.higher_is_better.items():
            value = header.metrics[name]
            metrics[name] = StoredMetric(
                value=math.nan if value is None else value,
                stderr=header.metrics.get(f"{name}_stderr"),
                higher_is_better=direction,
                log_scale=name in header.log_scale,
                baseline=header.baselines.get(name),
                is_accuracy=is_accuracy(name, index.get(name)),
                has_items=name in index,
            )
        return cls(
            name=header.name,
            evaluation=header.evaluation,
            model=header.model,
            step=header.step,
            kind=header.kind,
            metrics=metrics,
            stderr_by=header.stderr_by,
            settings=header.settings,
            provenance=header.provenance,
            in_study=header.in_study,
            details=header.model_extra or {},
            version=header.ambilm_version,
            items=ItemStore(index, read_arrays) if header.packed_scores else None,
            told=header.told,
            scorer_revision=header.scorer_revision,
        )


def is_accuracy(metric: str, entry: IndexEntry | None) -> bool:
    """Tell whether a metric judges answers. Its item scores show that, and without them its name must."""
    if entry:
        return entry.accuracy
    return _ACCURACY_NAMES.fullmatch(metric) is not None


def move_result(file: Path, folder: Path) -> Path:
    """Move a stored result into `folder`, under its own name unless that is taken.

    The item scores are copied before the header moves, so that a kill leaves the result whole in one place.
    """
    folder.mkdir(parents=True, exist_ok=True)
    item_files = _item_files(file)
    for path in item_files:
        write_atomically(folder / path.name, path.read_bytes())
    name = f"{time.time_ns()}-{file.name}" if (folder / file.name).exists() else file.name
    moved = file.rename(folder / name)
    for path in item_files:
        path.unlink(missing_ok=True)
    return moved


class _PackedScores(BaseModel, defer_build=True):
    metrics: dict[str, IndexEntry]
    file: str | None = Field(None, pattern=r"^[^/\x00]+\.npz$")
    arrays: list[str] = Field(default_factory=list)


class _Header(BaseModel, extra="allow", defer_build=True):
    """The JSON of the current format. Any further key is one of the evaluation's details."""

    format: int
    ambilm_version: str
    name: str
    evaluation: str
    model: str
    step: int | None
    kind: str
    told: tuple[Told, ...]
    scorer_revision: NonNegativeInt = 0
    metrics: dict[str, float | None]
    higher_is_better: dict[str, bool | None]
    """It names every metric, in order."""
    log_scale: list[str]
    stderr_by: str
    baselines: dict[str, Baseline]
    settings: dict[str, Any]
    provenance: Provenance
    in_study: bool = False
    packed_scores: _PackedScores | None = None


OWN_KEYS = frozenset(_Header.__annotations__)
"""The keys that an evaluation's details may not have."""


def _parse_header(values: object, source: object) -> _Header:
    if not isinstance(values, Mapping):
        raise UserError(f"{source} is damaged: it holds no JSON object. {_FIX}")
    require_format(values.get("format"), FORMAT, source)
    for key in ("metrics", "provenance", "settings"):
        if not isinstance(values.get(key, {}), dict):
            raise UserError(f"{source} is damaged: `{key}` is not an object. {_FIX}")
    try:
        header = _Header.model_validate(migrate.result(values))
    except ValidationError as error:
        mistake = error.errors()[0]
        key = ".".join(map(str, mistake["loc"]))
        problem = f"it has no `{key}`" if mistake["type"] == "missing" else f"`{key}` has a bad value"
        raise UserError(f"{source} is damaged: {problem}. {_FIX}") from None
    if not header.higher_is_better or not header.higher_is_better.keys() <= header.metrics.keys():
        raise UserError(f"{source} is damaged: some of its `metrics` are missing. {_FIX}")
    return header


def _arrays_in_json(file: Path, places: Sequence[int]) -> list[Array]:
    return arrays_in_text(json.loads(file.read_bytes())[ITEMS_KEY]["arrays"], places)


def _item_files(file: Path) -> set[Path]:
    """Find the item files of a result by their names, so that even a damaged header takes them along."""
    pattern = re.compile(re.escape(file.stem) + r"\.[0-9a-f]{16}\.npz")
    return {path for path in file.parent.glob("*.npz") if pattern.fullmatch(path.name)}
