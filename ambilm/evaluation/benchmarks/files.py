"""From `--data` to a benchmark's questions: which files are meant, and the answers that lie beside them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ambilm.errors import UserError
from ambilm.evaluation.benchmarks.layouts import recognise
from ambilm.evaluation.benchmarks.questions import Question, passage_of
from ambilm.io.storage import is_file
from ambilm.pipelines.readers.rows import Record
from ambilm.pipelines.readers.sources import is_hidden
from ambilm.pipelines.readers.texts import read_lines_or_records, read_records
from ambilm.records.location import Location

_TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def read_questions(location: str, encoding: str | None = None) -> tuple[str, list[Question]]:
    """The name of the layout, which is recognised from the first row's fields, and the questions."""
    files = _question_files(location, encoding)
    if not (records := list(_records(files, encoding))):
        raise UserError(f"{files[0]} holds no questions.")
    name, parse = recognise(records[0])
    if name in ("piqa", "social_iqa") and "label" not in records[0]:
        records = _with_labels(records, Location(files[0]), encoding)
    return name, [
        replace(each, passage=passage_of(row.get), place=row.place) for row in records for each in parse(row)
    ]


def layout_of(location: str, encoding: str | None = None) -> str | None:
    records = _records(_question_files(location, encoding), encoding)
    return next((recognise(record)[0] for record in records), None)


def benchmark_files(location: str, encoding: str | None) -> list[str]:
    """The files of questions, and that of their answers if there is one."""
    files = _question_files(location, encoding)
    labels = _labels_file(Location(files[0]))
    return [*files, labels.text] if is_file(labels) else files


def _records(files: Sequence[str], encoding: str | None) -> Iterator[Record]:
    return (record for file in files for record in read_records(file, encoding=encoding))


def _labels_file(questions: Location) -> Location:
    return questions.parent / f"{questions.name.partition('.')[0]}-labels.lst"


def _with_labels(records: Sequence[Record], questions: Location, encoding: str | None) -> list[Record]:
    """PIQA's or Social IQa's rows with a `label`, from the file of answers beside them."""
    file = _labels_file(questions)
    if not is_file(file):
        raise UserError(f"This benchmark keeps its answers in {file.name}. Put that file beside {questions}.")
    lines = read_lines_or_records(file.text, encoding)
    labels = [label for line in lines for label in line.text("text").split()]
    if len(labels) != len(records):
        raise UserError(f"{file} has {len(labels)} answers for the {len(records)} questions of {questions}.")
    pairs = zip(records, labels, strict=True)
    return [replace(record, fields={**record.fields, "label": label}) for record, label in pairs]


def _question_files(location: str, encoding: str | None) -> list[str]:
    """The one table in a folder, or all of BLiMP's. Others would be splits, which are not scored as one."""
    if not (Location(location).is_local and Location(location).path.is_dir()):
        return [location]
    folder = Location(location).path
    if len(files := _tables(folder, "*")) == 1:
        return files
    # BLiMP's archive unpacks into data/, and the hub has a folder for each paradigm.
    with suppress(UserError):
        if (below := files or _tables(folder, "*/*")) and all(
            layout_of(each, encoding) == "blimp" for each in below
        ):
            return below
    found = ", ".join(Path(file).name for file in files) or "no JSONL, CSV, TSV or Parquet file"
    raise UserError(f"{location} holds {found}. Give --data the one file to score.")


def _tables(folder: Path, pattern: str) -> list[str]:
    shown = (path for path in folder.glob(pattern) if not is_hidden(str(path.relative_to(folder))))
    return sorted(str(path) for path in shown if set(path.suffixes) & set(_TABLES))
