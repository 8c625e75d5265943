"""Multiple-choice files in their publishers' layouts, as the prompts that lm-eval makes of them."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from ambilm.errors import UserError
from ambilm.evaluation.benchmarks.squad import normalize_answer
from ambilm.io.text import read_text
from ambilm.pipelines.readers.rows import Record
from ambilm.pipelines.readers.texts import read_records

_TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class Question:
    options: Sequence[tuple[str, str]]
    """Each option's context and continuation, which a space joins."""
    right: Sequence[int]
    """The indices of the options that count as right."""

    def after_examples(self, solved: Sequence[Self], shots: int, rng: np.random.Generator) -> "Question":
        """This question after `shots` random ones of `solved`, each followed by its right answer."""
        shuffled = (solved[index] for index in rng.permutation(len(solved)))
        examples = list(itertools.islice((each for each in shuffled if not each._gives_away(self)), shots))
        if len(examples) < shots:
            others = len(examples)
            raise UserError(f"--shots is {shots}, but there are only {others} other questions to show.")
        preamble = "".join(" ".join(each.options[each.right[0]]) + "\n\n" for each in examples)
        return Question([(preamble + context, rest) for context, rest in self.options], self.right)

    def _gives_away(self, other: "Question") -> bool:
        """Whether the two share a context, or an option if they have no context."""
        mine = {context or continuation for context, continuation in self.options}
        return any((context or continuation) in mine for context, continuation in other.options)


def read_questions(location: str) -> tuple[str, list[Question]]:
    """The name of the layout, which is recognised from the first row's fields, and the questions."""
    location = _only_file(location)
    if not (records := list(read_records(location))):
        raise UserError(f"{location} holds no questions.")
    name, parse = _recognise(records[0])
    if name == "piqa" and "label" not in records[0]:
        records = _with_labels(records, Path(location).expanduser())
    return name, [question for record in records for question in parse(record)]


def _recognise(record: Record) -> tuple[str, Callable[[Record], Iterator[Question]]]:
    for name, fields, parse in _LAYOUTS:
        if all(field in record for field in fields):
            return name, parse
    raise UserError(
        f"{record.place}: the fields {', '.join(map(str, record.fields))} are those of no known benchmark. "
        'Write JSONL rows such as {"context": "Two and two make", "choices": ["three", "four"], "answer": 1}.'
    )


def _simple(record: Record) -> Iterator[Question]:
    """ambilm's own layout and llm-foundry's. A space is put before each choice, so typed ones are dropped."""
    context = record.text("context" if "context" in record else "query").strip(" ")
    choices = [choice.strip(" ") for choice in record.texts("choices")]
    yield _question(record, context, choices, "answer" if "answer" in record else "gold")


def _piqa(record: Record) -> Iterator[Question]:
    context = f"Question: {record.text('goal')}\nAnswer:"
    yield _question(record, context, [record.text("sol1"), record.text("sol2")], "label")


def _winogrande(record: Record) -> Iterator[Question]:
    before, blank, after = record.text("sentence").partition("_")
    if not blank:
        raise UserError(f"{record.place}: 'sentence' has no _ for the options to fill.")
    options = [(before + record.text(option), after.strip()) for option in ("option1", "option2")]
    yield Question(options, [_answer(record, "answer", ["1", "2"])])


def _schema(record: Record) -> Iterator[Question]:
    """llm-foundry's WinoGrande: the options are contexts, and share one continuation."""
    continuation = record.text("continuation").strip(" ")
    contexts = record.texts("context_options", nonempty=True)
    options = [(context.strip(" "), continuation) for context in contexts]
    yield Question(options, [_answer(record, "gold", range(len(options)))])


def _openbookqa(record: Record) -> Iterator[Question]:
    """As the publisher's JSONL, the publisher's TSV, or the hub's table."""
    if "question.stem" in record:
        stem, choices = record.text("question.stem"), record.records("question.choices")
        labels, texts = ([choice.text(key) for choice in choices] for key in ("label", "text"))
    elif "choices.text" in record:
        stem = record.text("question_stem")
        labels, texts = record.texts("choices.label"), record.texts("choices.text")
    else:
        stem, listed = record.text("Question Stem").strip(), record.text("Choices").strip()
        parts = re.split(r"(?:^| )\(([A-E])\) ", listed)
        labels, texts = parts[1::2], parts[2::2]
        if len(labels) < 2 or "".join(labels) != "ABCDE"[: len(labels)]:
            raise UserError(f"{record.place}: 'Choices' must read '(A) one (B) another ...'.")
    yield _question(record, stem, texts, "answerKey" if "answerKey" in record else "Answer Key", labels)


def _hellaswag(record: Record) -> Iterator[Question]:
    def plain(text: str) -> str:  # without WikiHow's bracketed markup
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = f"{record.text('activity_label')}: {record.text('ctx_a')} {record.text('ctx_b').capitalize()}"
    yield _question(record, plain(context), [*map(plain, record.texts("endings"))], "label")


def _storycloze(record: Record) -> Iterator[Question]:
    story = " ".join(record.text(f"InputSentence{number}").strip() for number in "1234")
    endings = [record.text(f"RandomFifthSentenceQuiz{number}").strip() for number in "12"]
    yield _question(record, story, endings, "AnswerRightEnding", ["1", "2"])


def _super_glue_record(record: Record) -> Iterator[Question]:
    """ReCoRD: each query's options are its sentence with each of the passage's entities in the blank."""
    passage = record.text("passage.text")
    story, *highlights = passage.strip().split("\n@highlight\n")
    context = f"{story}\n\n" + "".join(f"  - {highlight}.\n" for highlight in highlights)
    spans = [(span["start"], span["end"]) for span in record.records("passage.entities")]
    if not all(isinstance(edge, int) for edge in itertools.chain(*spans)):
        raise UserError(f"{record.place}: each entity needs whole numbers as 'start' and 'end'.")
    entities = sorted({passage[start : end + 1] for start, end in spans})
    for query in record.records("qas", nonempty=True):
        answers = {normalize_answer(answer.text("text")) for answer in query.records("answers")}
        right = [index for index, entity in enumerate(entities) if normalize_answer(entity) in answers]
        if not right:
            raise UserError(f"{record.place}: no answer of a query is among the passage's entities.")
        filled = (query.text("query").replace("@placeholder", entity) for entity in entities)
        yield Question([(context, f"  - {sentence}") for sentence in filled], right)


# Each layout's name, the fields by which it is recognised, and its parser. The first match is used.
_LAYOUTS: list[tuple[str, tuple[str, ...], Callable[[Record], Iterator[Question]]]] = [
    ("piqa", ("goal", "sol1", "sol2"), _piqa),
    ("winogrande", ("sentence", "option1", "option2"), _winogrande),
    ("winogrande", ("context_options", "continuation"), _schema),
    ("openbookqa", ("question.stem", "question.choices"), _openbookqa),
    ("openbookqa", ("question_stem", "choices"), _openbookqa),
    ("hellaswag", ("ctx_a", "endings"), _hellaswag),
    ("storycloze", ("InputSentence1",), _storycloze),
    ("record", ("passage.text", "qas"), _super_glue_record),
    ("multiple_choice", ("context", "choices"), _simple),
    ("multiple_choice", ("query", "choices"), _simple),
]


def _question(
    record: Record, context: str, choices: Sequence[str], key: str, labels: Sequence[str] | None = None
) -> Question:
    if len(choices) < 2 or len(labels or choices) != len(choices):
        raise UserError(f"{record.place}: a question needs two or more choices, and no label without one.")
    if not all(choice.strip() for choice in choices):  # with no tokens its loss is 0, so it would always win
        raise UserError(f"{record.place}: one of the choices is blank. Fill it in, or remove it.")
    right = _answer(record, key, labels or range(len(choices)))
    return Question([(context, choice) for choice in choices], [right])


def _answer(record: Record, key: str, labels: Sequence[object]) -> int:
    names = [*map(str, labels)]
    label = record.text(key).strip().removesuffix(".0")  # as pandas writes a column that has a gap
    if label not in names:
        problem = f"'{key}' is '{label}', but must be one of {', '.join(names)}"
        raise UserError(f"{record.place}: {problem}. A test split without answers cannot be scored.")
    return names.index(label)


def _with_labels(records: Sequence[Record], path: Path) -> list[Record]:
    """PIQA's rows with a `label`, from the file of answers beside them."""
    file = path.with_name(f"{path.name.partition('.')[0]}-labels.lst")
    if not file.is_file():
        raise UserError(f"PIQA keeps its answers in {file.name}. Put that file beside {path}.")
    if len(labels := read_text(file).split()) != len(records):
        raise UserError(f"{file} has {len(labels)} answers for the {len(records)} questions of {path}.")
    pairs = zip(records, labels, strict=True)
    return [replace(record, fields={**record.fields, "label": label}) for record, label in pairs]


def _only_file(location: str) -> str:
    """The one table in a folder. Several would be a benchmark's splits, which must not be scored as one."""
    if not (folder := Path(location).expanduser()).is_dir():
        return location
    files = sorted(path for path in folder.iterdir() if set(path.suffixes) & set(_TABLES))
    if len(files) != 1:
        found = ", ".join(file.name for file in files) or "no JSONL, CSV, TSV or Parquet file"
        raise UserError(f"{location} holds {found}. Give --data the one file to score.")
    return str(files[0])
