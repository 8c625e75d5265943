"""The rows of a file as a task's items, with the checks that all tasks share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ambilm.errors import UserError
from ambilm.finetuning.catalogue import TASKS, TaskSpec
from ambilm.finetuning.items import NO_LABEL, Item, Unlabelled, item_id
from ambilm.finetuning.reading.pairs import read_pairs
from ambilm.finetuning.reading.questions import choices, questions
from ambilm.finetuning.reading.tagged import TaggedReader
from ambilm.io.progress import say
from ambilm.pipelines.readers.fields import NO_FIELD, numbers
from ambilm.pipelines.readers.rows import Record, no_field
from ambilm.pipelines.readers.texts import read_records

_NLI_CLASSES = TASKS["mnli"].classes
_WITH_INSTRUCTION = ("input", "context")
_INPUT_FIELDS = (
    "instruction",
    "system",
    "prompt",
    "input",
    "context",
    "passage",
    "question",
    "title",
    "hypothesis",
)


@dataclass(frozen=True)
class ItemReader:
    """How a task's files are read."""

    task: str
    text_fields: tuple[str, ...] = ()
    label_field: str | None = None
    encoding: str | None = None
    tell: Callable[[str], object] = say
    """Where warnings go."""
    instructions: bool = True
    tags: tuple[str, ...] = ()

    def read(self, path: str, *, labelled: bool = True) -> list[Item]:
        """With `labelled=False` the file may have no labels at all, though not just some."""
        spec = TASKS[self.task]
        if spec.kind in ("choice", "qa"):
            parse = choices if spec.kind == "choice" else questions
            items = [item for record in read_records(path, encoding=self.encoding) for item in parse(record)]
        elif spec.kind == "tagging":
            reader = TaggedReader(next(iter(self.text_fields), None), self.label_field, self.tags, self.tell)
            items = list(reader.read(path, self.encoding))
        elif spec.kind == "contrastive":
            items = list(read_pairs(path, self.text_fields, self.encoding, self.tell))
        else:
            items = list(self._table(path, spec, labelled))
        if not items:
            raise UserError(f"There are no items in {path}.")
        items = self._without_hidden_labels(items, path, labelled)
        if labelled and (empty := next((item for item in items if not any(item.texts)), None)):
            raise UserError(f"{empty.place}: it has no text. Remove it.")  # a spreadsheet's total, perhaps
        bare = [item for item in items if not item.answers]
        if bare and (labelled or len(bare) < len(items)):
            error = UserError if len(bare) < len(items) else Unlabelled
            raise error(f"{bare[0].place}: it has no label or answer. Give it one, or remove it.")
        return _with_numbers(items) if spec.kind == "regression" and not bare else items

    def _without_hidden_labels(self, items: list[Item], path: str, labelled: bool) -> list[Item]:
        """The hub writes -1 for a label that is withheld or disputed, and SNLI's publishers a dash."""
        labels = {item.answers[0] for item in items if item.answers}
        if TASKS[self.task].kind in ("qa", "seq2seq", "contrastive") or not (marks := labels & NO_LABEL):
            return items
        if labels == marks and labelled:
            raise Unlabelled(f"Every label in {path} is {min(marks)}, which means hidden. Use another split.")
        if labels != marks and not self._means_none(min(marks), labels - marks, path):
            return items
        kept = [item for item in items if marks.isdisjoint(item.answers)]
        rows = f"{len(items) - len(kept):,} rows of {path}"
        if labelled:
            self.tell(f"warning: leaving out {rows} whose label, {min(marks)}, means none.")
            return kept
        if kept:
            self.tell(f"warning: {rows} have the label {min(marks)}, so there are no metrics.")
        return [replace(item, answers=()) for item in items]  # every row needs its prediction

    def _means_none(self, mark: str, others: set[str], path: str) -> bool:
        """In a user's own task, -1 may be a point of a scale, and a dash the opposite of a plus."""
        if self.task != "classification":
            return self.task != "regression"
        if mark == "-":
            return others <= set(_NLI_CLASSES)
        if others == {"0", "1"}:
            self.tell(f"warning: the label -1 in {path} is a class. If it means none, remove those rows.")
        return {"0", "1", "2"} <= others and "-2" not in others

    def _table(self, path: str, spec: TaskSpec, labelled: bool) -> Iterator[Item]:
        names, records = self._open(path, spec)
        candidates, label = (self.label_field,) if self.label_field else spec.label, None
        numbered = {str(index): name for index, name in enumerate(spec.hub_classes)}
        for record in records:
            label = label or next((name for name in candidates if name in record), None)
            if label is None and labelled:
                raise Unlabelled(f"{record.place}: {no_field(candidates[0], record.fields)}.{self._advice}")
            value = record.get(label) if label else None
            several = spec.kind == "seq2seq" and isinstance(value, list)
            if label is None or value is None:
                answers = []
            else:
                answers = record.texts(label) if several else [record.text(label)]
            texts = tuple(record.text(name).strip() for name in names)
            if names in (("instruction",), ("input",)) and self._instructed(record):
                parts = (
                    record.text(key).strip() for key in ("instruction", *_WITH_INSTRUCTION) if record.get(key)
                )
                texts = ("\n\n".join(filter(None, parts)),)
            answers = [numbered.get(each.strip(), each.strip()) for each in answers]
            yield Item(record.place, texts, tuple(filter(None, answers)), id=item_id(record))

    def _open(self, path: str, spec: TaskSpec) -> tuple[tuple[str, ...], Iterator[Record]]:
        """The names of the text columns, found by trying each known set of them, and the file's rows."""
        ways: list[tuple[tuple[str, ...], tuple[str, ...] | None]]
        ways = [(names, None) for names in ((self.text_fields,) if self.text_fields else spec.texts)]
        ways = [way for way in ways if self.instructions or self.text_fields or way[0] != ("instruction",)]
        ways += [(spec.texts[0], spec.columns)] if spec.columns else []
        missing = None
        for names, columns in ways:
            records = read_records(path, fields=names, columns=columns, encoding=self.encoding)
            try:
                first = next(records, None)
            except UserError as error:
                if NO_FIELD not in str(error):
                    raise
                missing = error if missing is None or names == ("text",) else missing
            else:
                if names == ("source",) and first and self._instructed(first) and "target" not in first:
                    continue  # `source` then says where the row came from
                if first and not self.text_fields and self.task == spec.kind:
                    self._warn_of_unread(first, names)
                return names, chain([first] if first else [], records)
        raise UserError(f"{missing}{self._advice}")

    def _instructed(self, record: Record) -> bool:
        """Whether the row is in Alpaca's or Dolly's layout."""
        return self.instructions and not self.text_fields and "instruction" in record

    def _warn_of_unread(self, record: Record, names: tuple[str, ...]) -> None:
        """A guess at the text's column must not hide another that is part of the input."""
        read = {*names, self.label_field, *(_WITH_INSTRUCTION if names == ("instruction",) else ())}
        if unread := [key for key in _INPUT_FIELDS if key not in read and record.get(key)]:
            self.tell(f"warning: {record.file} has '{unread[0]}', which is not read.{self._advice}")

    @property
    def _advice(self) -> str:
        kind = TASKS[self.task].kind
        task = "" if kind == self.task else f"--task {kind}, "
        return f" Name the columns with {task}--text-fields and --label-field."


def _with_numbers(items: Sequence[Item]) -> list[Item]:
    """The items with each label checked to be a number, and spelled as Python does."""
    found = numbers([(item.place, item.answers[0]) for item in items])
    return [replace(item, answers=(repr(number),)) for item, number in zip(items, found, strict=True)]
